/* The anynpu plugin ABI. A plugin is a shared library that exports anynpu_get_plugin.
 *
 * Versions. Adding an enum value, or a field at the end of a table or of a struct that is passed
 * alone by pointer, raises the minor version. Any other edit raises the major version; that
 * includes growing a struct that is passed in arrays. The host loads any plugin of its own major
 * version and treats the slots past a table's `size` as null. A plugin declines enum values that
 * it does not know.
 *
 * Errors. A call that fails returns a code and leaves its text in last_error(). Nothing throws,
 * aborts or prints across this boundary.
 *
 * Pointers. Unless a field says otherwise, the caller owns it and it is valid for that call only.
 * Device buffers stay valid until the work queued on them has finished.
 *
 * Threads. Any thread may call. Calls act on that thread's current device. */
#pragma once

/* NOLINTBEGIN(modernize-*,performance-enum-size,readability-identifier-naming): plain C */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
#define ANYNPU_ENUM(name) enum name : int32_t
extern "C" {
#else
#define ANYNPU_ENUM(name) \
  typedef int32_t name;   \
  enum
#endif

#define ANYNPU_ABI_MAJOR 1
/* A 1.0 plugin's table ends before `graph`. Fields that 1.2 adds say so. */
#define ANYNPU_ABI_MINOR 2
#define ANYNPU_MAX_DIMS 8
#define ANYNPU_ANY_SOURCE (-1)

ANYNPU_ENUM(anynpu_status){
    ANYNPU_OK = 0,
    ANYNPU_INVALID_ARGUMENT = 1,
    ANYNPU_UNSUPPORTED = 2,
    ANYNPU_OUT_OF_MEMORY = 3,
    ANYNPU_UNAVAILABLE = 4, /* no SDK, driver or device */
    ANYNPU_TIMEOUT = 5,
    ANYNPU_PEER_FAILED = 6, /* a peer died, left or aborted */
    ANYNPU_MISMATCH = 7,    /* ranks asked for different things */
    ANYNPU_ABORTED = 8,
    ANYNPU_INTERRUPTED = 9,
    ANYNPU_DEVICE_ERROR = 10, /* an SDK call failed */
    ANYNPU_INTERNAL = 11,
};

ANYNPU_ENUM(anynpu_dtype){
    ANYNPU_BOOL = 0,
    ANYNPU_UINT8 = 1,
    ANYNPU_INT8 = 2,
    ANYNPU_UINT16 = 3,
    ANYNPU_INT16 = 4,
    ANYNPU_UINT32 = 5,
    ANYNPU_INT32 = 6,
    ANYNPU_UINT64 = 7,
    ANYNPU_INT64 = 8,
    ANYNPU_FLOAT16 = 9,
    ANYNPU_BFLOAT16 = 10,
    ANYNPU_FLOAT32 = 11,
    ANYNPU_FLOAT64 = 12,
    ANYNPU_FLOAT8_E4M3FN = 13,
    ANYNPU_FLOAT8_E5M2 = 14,
    /* The types below are moved but never reduced. */
    ANYNPU_FLOAT8_E4M3FNUZ = 15,
    ANYNPU_FLOAT8_E5M2FNUZ = 16,
    ANYNPU_FLOAT8_E8M0 = 17,
    ANYNPU_FLOAT4_E2M1_X2 = 18, /* one element is a byte: two values, the even one low */
    ANYNPU_COMPLEX32 = 19,
    ANYNPU_COMPLEX64 = 20,
    ANYNPU_COMPLEX128 = 21,
};

/* On bool, SUM and MAX mean "or", and PRODUCT and MIN mean "and". MIN and MAX propagate NaN.
 * Integer AVG truncates toward zero. */
ANYNPU_ENUM(anynpu_reduce_op){
    ANYNPU_SUM = 0,  ANYNPU_AVG = 1, ANYNPU_PRODUCT = 2, ANYNPU_MIN = 3,        ANYNPU_MAX = 4,
    ANYNPU_BAND = 5, ANYNPU_BOR = 6, ANYNPU_BXOR = 7,    ANYNPU_PREMUL_SUM = 8,
};

/* A stream is the SDK's own handle, so the host may pass one that another library made. */
typedef struct anynpu_stream anynpu_stream;
typedef struct anynpu_event anynpu_event;
typedef struct anynpu_gate anynpu_gate;
typedef struct anynpu_comm anynpu_comm;
typedef struct anynpu_graph anynpu_graph;

/* A view of device memory. Strides count elements, are never negative, and are 0 to broadcast. */
typedef struct anynpu_tensor {
  void* data;
  anynpu_dtype dtype;
  int32_t dims;
  int64_t shape[ANYNPU_MAX_DIMS];
  int64_t strides[ANYNPU_MAX_DIMS];
} anynpu_tensor;

/* `count` contiguous elements of device memory. */
typedef struct anynpu_span {
  void* data;
  size_t count;
} anynpu_span;

/* What the host lends to one launch. The callbacks serve the calling thread only. */
typedef struct anynpu_call {
  anynpu_stream* stream;
  int32_t threads;    /* host threads that the call may compute on; at least 1 */
  int64_t timeout_ms; /* longest wait for a peer; always positive */
  void* user;
  /* Device memory, aligned to 64 bytes, that stays valid for the work that this call queues.
   * Null when there is none left. */
  void* (*workspace)(void* user, size_t bytes);
  /* Poll this about every 100 ms while blocked; on nonzero, return ANYNPU_INTERRUPTED. */
  int (*interrupted)(void* user);
} anynpu_call;

/* ---- Runtime ---- */

ANYNPU_ENUM(anynpu_copy_kind){
    ANYNPU_HOST_TO_DEVICE = 0,
    ANYNPU_DEVICE_TO_HOST = 1,
    ANYNPU_DEVICE_TO_DEVICE = 2,
};

typedef struct anynpu_device_info {
  char name[128]; /* the chip; ranks with equal names must get equal answers from supports() */
  size_t free_bytes;
  size_t total_bytes;
} anynpu_device_info;

/* Slots are required unless noted. Sizes are never 0. Only the *_synchronize calls wait for queued
 * work: in particular, freeing and destroying do not. */
typedef struct anynpu_runtime_table {
  size_t size;
  anynpu_status (*device_count)(int32_t* count);
  anynpu_status (*device_info)(anynpu_device_info* info);
  anynpu_status (*set_device)(int32_t device);
  anynpu_status (*get_device)(int32_t* device); /* -1 while this thread has none */
  anynpu_status (*device_synchronize)(void);

  /* Aligned to 64 bytes. The host cuts blocks into pieces that are multiples of 512 bytes and,
   * unless memory is host-addressable, leaves 32 spare bytes after each piece's data. */
  anynpu_status (*device_alloc)(size_t bytes, void** data);
  anynpu_status (*device_free)(void* data, size_t bytes);
  anynpu_status (*pinned_alloc)(size_t bytes, void** data);
  anynpu_status (*pinned_free)(void* data, size_t bytes);
  /* Queued on the stream. Host memory stays valid until the stream has passed the copy. */
  anynpu_status (*copy)(void* to, const void* from, size_t bytes, anynpu_copy_kind kind,
                        anynpu_stream* stream);
  anynpu_status (*set_bytes)(void* to, uint8_t value, size_t bytes, anynpu_stream* stream);

  anynpu_status (*stream_create)(int32_t high_priority, anynpu_stream** stream);
  anynpu_status (*stream_destroy)(anynpu_stream* stream);
  anynpu_status (*stream_query)(anynpu_stream* stream, int32_t* done);
  anynpu_status (*stream_synchronize)(anynpu_stream* stream);
  /* Waits for the event's latest record; an event that was never recorded counts as done. */
  anynpu_status (*stream_wait_event)(anynpu_stream* stream, anynpu_event* event);

  anynpu_status (*event_create)(int32_t timing, anynpu_event** event);
  anynpu_status (*event_destroy)(anynpu_event* event);
  anynpu_status (*event_record)(anynpu_event* event, anynpu_stream* stream);
  anynpu_status (*event_query)(anynpu_event* event, int32_t* done);
  anynpu_status (*event_synchronize)(anynpu_event* event);
  anynpu_status (*event_elapsed_ms)(anynpu_event* start, anynpu_event* end, float* ms);

  /* 1.2, optional, for an SDK whose communicators can't abort: drops the stream's queued work,
   * records of events included. The host calls it on each stream that waits for failed work. */
  anynpu_status (*stream_abort)(anynpu_stream* stream);
  /* 1.2, optional as a set; they need stream_abort. A gate holds a stream for work that is not yet
   * queued: each wait takes one open, which may be queued later. ANYNPU_UNSUPPORTED from
   * gate_create or stream_abort means that this chip has none. */
  anynpu_status (*gate_create)(anynpu_gate** gate);
  anynpu_status (*gate_destroy)(anynpu_gate* gate);
  anynpu_status (*gate_wait)(anynpu_gate* gate, anynpu_stream* stream);
  anynpu_status (*gate_open)(anynpu_gate* gate, anynpu_stream* stream);
} anynpu_runtime_table;

/* ---- Collectives ---- */

/* A key-value store private to one communicator's set-up. */
typedef struct anynpu_rendezvous {
  void* user;
  anynpu_status (*set)(void* user, const char* key, const void* value, size_t bytes);
  /* Blocks until the key is set or the timeout ends. The value lives until the next get. */
  anynpu_status (*get)(void* user, const char* key, const void** value, size_t* bytes);
} anynpu_rendezvous;

typedef struct anynpu_comm_config {
  int32_t rank;
  int32_t size;
  const int32_t* labels; /* [size]: the number by which messages name each rank */
  int64_t timeout_ms;
  anynpu_rendezvous rendezvous;
} anynpu_comm_config;

/* "One" is a single span and "each" is one span per rank. Parts may differ in length. */
ANYNPU_ENUM(anynpu_collective_kind){
    ANYNPU_BARRIER = 0,        /* no buffers */
    ANYNPU_BROADCAST = 1,      /* recv: one, which the root reads */
    ANYNPU_ALL_REDUCE = 2,     /* send: one; recv: one, which may be the same */
    ANYNPU_REDUCE = 3,         /* send: one; recv: one on the root, which may be the same */
    ANYNPU_ALL_GATHER = 4,     /* send: one; recv: each, where this rank's may be the same */
    ANYNPU_REDUCE_SCATTER = 5, /* send: each; recv: one, which may be this rank's part */
    ANYNPU_GATHER = 6,         /* send: one; recv: each on the root */
    ANYNPU_SCATTER = 7,        /* send: each on the root; recv: one */
    ANYNPU_ALL_TO_ALL = 8,     /* send: each; recv: each; no overlap */
};

typedef struct anynpu_collective {
  anynpu_collective_kind kind;
  anynpu_dtype dtype;
  anynpu_reduce_op reduce; /* ANYNPU_SUM where nothing is reduced */
  int32_t root;            /* 0 where there is none */
  double factor;           /* for PREMUL_SUM: multiplies this rank's input */
  const anynpu_span* send; /* null where the kind has none on this rank */
  const anynpu_span* recv;
  /* 1.2: null, or what else the ranks must agree on, such as the sizes of the tensors packed
   * into the buffer. Only a plugin that compares the ranks' calls reads it. */
  const char* detail;
} anynpu_collective;

typedef struct anynpu_message {
  int32_t is_send;
  int32_t peer; /* a posted receive may name ANYNPU_ANY_SOURCE */
  int32_t tag;  /* used by post() only */
  anynpu_dtype dtype;
  anynpu_span buffer;
} anynpu_message;

/* The callbacks run on any thread, perhaps inside post(). */
typedef struct anynpu_completion {
  void* user;
  /* Called exactly once, with no plugin lock held. `error` is null on success. */
  void (*done)(void* user, anynpu_status status, const char* error, int32_t peer);
  /* Optional, for a receive that also waits elsewhere. Called once a message matches; it must not
   * call the plugin. On 0 the message stays queued and the receive ends with ANYNPU_ABORTED. */
  int (*claim)(void* user);
} anynpu_completion;

ANYNPU_ENUM(anynpu_peer_state){
    ANYNPU_PEER_PRESENT = 0,
    ANYNPU_PEER_BROKEN = 1, /* its communicator has failed, and it may make another */
    ANYNPU_PEER_LEFT = 2,   /* it has destroyed its communicator, or exited with code 0 */
    ANYNPU_PEER_LOST = 3,   /* it was killed, cut off or ended by an error */
};

/* The host makes one launch(), transfer() or fused op at a time on a communicator, in the same
 * order on all ranks. post(), progress(), abort() and async_error() may come at any time. For work
 * on streams, the host keeps the deadlines, compares the ranks' calls and orders the streams. */
typedef struct anynpu_comm_table {
  size_t size;
  /* Optional; called on all ranks. Fills island[size], equally on all of them, with the lowest
   * rank that each can share a communicator with. When null, all ranks can. */
  anynpu_status (*partition)(const anynpu_comm_config* config, int32_t* island);
  /* Called on all ranks, each with its device current. May block until they arrive. */
  anynpu_status (*create)(const anynpu_comm_config* config, anynpu_comm** comm);
  /* One process drives all ranks: rank i runs on devices[i], from a thread of its own. */
  anynpu_status (*create_all)(int32_t size, const int32_t* devices, int64_t timeout_ms,
                              anynpu_comm** comms);
  /* Frees the communicator, whose work has finished or was aborted. No other call is running. */
  anynpu_status (*destroy)(anynpu_comm* comm);
  /* Fails pending work, and a launch that is blocked, as far as the SDK can. Does not block. */
  anynpu_status (*abort)(anynpu_comm* comm, const char* reason);
  /* Returns the error that broke the communicator, or ANYNPU_OK. Does not block. */
  anynpu_status (*async_error)(anynpu_comm* comm);

  /* `uneven` is set when an all-gather's or reduce-scatter's parts differ in length, and always
   * for all-to-all. The host retries plain data movement as ANYNPU_UINT8. */
  int (*supports)(anynpu_comm* comm, anynpu_collective_kind kind, anynpu_dtype dtype,
                  anynpu_reduce_op reduce, int32_t uneven);
  /* Unless the plugin has ANYNPU_ANY_LAYOUT, "each" spans lie back to back in rank order. */
  anynpu_status (*launch)(anynpu_comm* comm, const anynpu_collective* collective,
                          const anynpu_call* call);
  /* Queues sends and receives that do not block each other. They match in order between two
   * ranks, with equal lengths, and never match post(). Unless the plugin has ANYNPU_ANY_LAYOUT,
   * they are ANYNPU_UINT8, never empty, never to the rank itself, and at most one send and one
   * receive for each peer. */
  anynpu_status (*transfer)(anynpu_comm* comm, const anynpu_message* messages, size_t count,
                            const anynpu_call* call);

  /* Optional pair, for host-addressable memory: tagged messages outside any stream. post() never
   * waits for a peer and the message advances by itself; if post() fails, `done` is not called. */
  anynpu_status (*post)(anynpu_comm* comm, const anynpu_message* message,
                        const anynpu_completion* completion, int64_t timeout_ms);
  /* Lends this thread to posted messages until finished(user) is nonzero or wait_ms has passed. */
  anynpu_status (*progress)(anynpu_comm* comm, int (*finished)(void* user), void* user,
                            int64_t wait_ms);

  /* 1.2, optional, for host-addressable memory: asks, before a launch(), whether all ranks would
   * rather run the fused op that `key` stands for. A rank that makes the launch() without asking
   * answers no, and its call then matches the others' next one. */
  anynpu_status (*offer)(anynpu_comm* comm, uint64_t key, const anynpu_call* call,
                         int32_t* unanimous);
  /* 1.2, optional, for host-addressable memory. Does not block, and works after a failure. */
  anynpu_status (*peer_state)(anynpu_comm* comm, int32_t rank, anynpu_peer_state* state);
} anynpu_comm_table;

/* ---- Ops ---- */

/* Inputs -> outputs. `bias` is [N], optional and always last. Matrices have two dims. Outputs are
 * contiguous unless noted and do not overlap inputs, except that an elementwise op's output may
 * be one of its inputs exactly. Half types accumulate in float32; float32 is never lowered. */
ANYNPU_ENUM(anynpu_op_kind){
    /* from -> to: one shape, any strides on both, converting the dtype */
    ANYNPU_OP_COPY = 0,
    /* -> to: any strides; `value` points to one element in host memory */
    ANYNPU_OP_FILL = 1,
    /* x0, x1, ... -> y: one shape, folded in order with `reduce`. `scalars` are empty, a
     * coefficient per input (SUM), or a divisor in place of the input count (AVG). The inputs
     * share a dtype; between floating types y may have another. */
    ANYNPU_OP_ELTWISE = 2,
    /* x [M,K], w [K,N], bias -> y [M,N]. `scalars` are empty or {alpha, beta}, for
     * alpha * x @ w + beta * bias; here bias may also be [M,N]. With half inputs y may be
     * float32. With no bias, all three may have a leading batch dim. */
    ANYNPU_OP_MATMUL = 3,
    /* x [M,K], w [K,N], bias -> reduce(x @ w) + bias, [M,N]. K may differ between ranks.
     * The host plugin alone also gets a bias of [M,N], for reduce(x @ w + bias). */
    ANYNPU_OP_MATMUL_ALL_REDUCE = 4,
    /* as above -> this rank's rows of it, [M/ranks,N] */
    ANYNPU_OP_MATMUL_REDUCE_SCATTER = 5,
    /* x [M,K], w [K,N], bias -> y [M*ranks,N], gathered [M*ranks,K]. N may differ between ranks. */
    ANYNPU_OP_ALL_GATHER_MATMUL = 6,
    /* x [M,K] -> data (FLOAT4_E2M1_X2 [M,K/2] or FLOAT8_E4M3FN [M,K]), scale (E8M0 [M,K/32]).
     * All tensors of the MX ops are contiguous. */
    ANYNPU_OP_MX_QUANTIZE = 7,
    /* data, scale -> y [M,K] */
    ANYNPU_OP_MX_DEQUANTIZE = 8,
    /* a, a_scale (M rows), b, b_scale (N rows), bias (float32) -> a @ b.T + bias, [M,N] */
    ANYNPU_OP_MX_MATMUL = 9,
    /* Since 1.2. x [M,N], weight [N] -> x * rstd * weight, rstd [M,1]. rstd is 1 / sqrt(mean(x^2) +
     * eps) in float32, or float64 for that dtype. `scalars` are {eps}. All are contiguous. */
    ANYNPU_OP_RMS_NORM = 10,
    /* the gradient of y, x, rstd, weight -> the gradients of x and of weight */
    ANYNPU_OP_RMS_NORM_BACKWARD = 11,
};

/* Optional tensors at the end of `inputs` or `outputs` are left out by the count. One before a
 * tensor that is there keeps its place, with null data and the shape [0]. */
typedef struct anynpu_op {
  anynpu_op_kind kind;
  anynpu_reduce_op reduce;
  const anynpu_tensor* inputs;
  size_t input_count;
  const anynpu_tensor* outputs;
  size_t output_count;
  const double* scalars;
  size_t scalar_count;
  const void* value;
  anynpu_comm* comm; /* for the ops that communicate */
  int32_t chunks;    /* pieces to overlap; 0 lets the plugin choose */
} anynpu_op;

/* The host has checked shapes and dtypes. Unless the op communicates, at least one of its outputs
 * is not empty. */
typedef struct anynpu_ops_table {
  size_t size;
  /* Answers from the description alone: it must not read the tensors' data, or change anything. */
  int (*supports)(const anynpu_op* op);
  anynpu_status (*launch)(const anynpu_op* op, const anynpu_call* call);

  /* Since 1.2; optional, and asked only about an op that is supported. */
  /* For host-addressable memory: whether a caller that has a CPU kernel should prefer its own. */
  int (*is_slow)(const anynpu_op* op);
  /* For an op that communicates, before the ranks agree on its route: takes for `comm`, until that
   * is destroyed, what only one communicator of a device can have. 0 if another one has it. */
  int (*reserve)(const anynpu_op* op);
} anynpu_ops_table;

/* ---- Graphs ---- */

ANYNPU_ENUM(anynpu_node_kind){
    ANYNPU_NODE_INPUT = 0,   /* the graph's next input */
    ANYNPU_NODE_ELTWISE = 1, /* SUM, PRODUCT or MAX of operands of one shape */
    ANYNPU_NODE_ADD = 2,     /* two operands, broadcast against each other */
    ANYNPU_NODE_MATMUL = 3,  /* two matrices, each perhaps transposed */
    /* Since 1.2. Any other op is this plus its anynpu_op_kind: the operands are its inputs, the
     * coefficients its scalars, and the result is its first output. */
    ANYNPU_NODE_OP = 256,
};

typedef struct anynpu_node {
  anynpu_node_kind kind;
  anynpu_reduce_op reduce;
  int32_t transpose[2];
  const int32_t* operands; /* indices of earlier nodes */
  size_t operand_count;
  const double* coefficients; /* null, or one per operand of a SUM */
  anynpu_tensor result;       /* dtype and shape; contiguous, with null data */
} anynpu_node;

typedef struct anynpu_graph_table {
  size_t size;
  /* ANYNPU_UNSUPPORTED makes the host run this graph op by op. */
  anynpu_status (*build)(const anynpu_node* nodes, size_t node_count, const int32_t* outputs,
                         size_t output_count, anynpu_graph** graph);
  /* Buffers are contiguous and aligned to 64 bytes. */
  anynpu_status (*run)(anynpu_graph* graph, void* const* inputs, void* const* outputs,
                       const anynpu_call* call);
  /* The graph's queued runs have finished. */
  anynpu_status (*destroy)(anynpu_graph* graph);
} anynpu_graph_table;

/* Starts and stops the SDK's own dump, beside the host's. */
typedef struct anynpu_dump_table {
  size_t size;
  anynpu_status (*start)(const char* directory);
  anynpu_status (*stop)(void);
} anynpu_dump_table;

/* ---- The plugin ---- */

ANYNPU_ENUM(anynpu_log_level){ANYNPU_LOG_DEBUG = 0, ANYNPU_LOG_WARNING = 1};

/* Valid for the life of the process. */
typedef struct anynpu_host {
  uint32_t abi_minor;
  /* The config's value for one of the plugin's options, or null. */
  const char* (*option)(const struct anynpu_host* host, const char* name);
  void (*log)(const struct anynpu_host* host, anynpu_log_level level, const char* message);
} anynpu_host;

ANYNPU_ENUM(anynpu_option_type){
    ANYNPU_OPTION_TEXT = 0,
    ANYNPU_OPTION_PATH = 1,    /* made absolute, relative to the config file */
    ANYNPU_OPTION_INTEGER = 2, /* given in decimal */
    ANYNPU_OPTION_BOOL = 3,    /* given as "true" or "false" */
};

typedef struct anynpu_option {
  const char* name;
  anynpu_option_type type;
} anynpu_option;

ANYNPU_ENUM(anynpu_feature){
    /* The host may read and write device memory, and ops take any host memory. Every call has
     * finished its work on return, so streams order nothing. */
    ANYNPU_HOST_MEMORY = 1,
    /* Collectives take parts at any address, and fused ops any strides. Without it, x and bias
     * are contiguous, and w is contiguous or a transposed view. */
    ANYNPU_ANY_LAYOUT = 2,
};

/* Lives as long as the process: the host never unloads a plugin. */
typedef struct anynpu_plugin {
  uint32_t abi_major; /* these three fields stay first in every version */
  uint32_t abi_minor;
  size_t size;
  const char* name;  /* lower case */
  uint32_t features; /* anynpu_feature bits */
  const anynpu_option* options;
  size_t option_count;
  /* Opens the SDK. Comes before any table call, and again only after a failure. */
  anynpu_status (*init)(const anynpu_host* host);
  /* The text of this thread's latest failure; lives until the thread's next call. */
  const char* (*last_error)(void);
  /* After init: "name: value" lines about the SDK, such as versions and library paths. */
  const char* (*describe)(void);
  const anynpu_runtime_table* runtime;
  const anynpu_comm_table* comm; /* optional, like the tables below */
  const anynpu_ops_table* ops;
  const anynpu_graph_table* graph;
  const anynpu_dump_table* dump;
} anynpu_plugin;

/* Must not touch the SDK. */
__attribute__((visibility("default"))) const anynpu_plugin* anynpu_get_plugin(void);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*,performance-enum-size,readability-identifier-naming) */
