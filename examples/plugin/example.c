/* A small but complete plugin. Its "device" is malloc, its streams finish each call at once, and
 * its one kernel adds float32 tensors. anynpu supplies every other op and all collectives. */
#include <anynpu/plugin.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

static int32_t devices = 1;
static _Thread_local int32_t current_device = -1;
static _Thread_local const char* error_text = "";

static anynpu_status fail(anynpu_status status, const char* text) {
  error_text = text;
  return status;
}

/* ---- Devices and memory ---- */

static anynpu_status device_count(int32_t* count) {
  *count = devices;
  return ANYNPU_OK;
}

static anynpu_status device_info(anynpu_device_info* info) {
  *info = (anynpu_device_info){.name = "Example", .free_bytes = 1 << 30, .total_bytes = 1 << 30};
  return ANYNPU_OK;
}

static anynpu_status set_device(int32_t device) {
  if (device < 0 || device >= devices) return fail(ANYNPU_INVALID_ARGUMENT, "no such device");
  current_device = device;
  return ANYNPU_OK;
}

static anynpu_status get_device(int32_t* device) {
  *device = current_device;
  return ANYNPU_OK;
}

static anynpu_status allocate(size_t bytes, void** data) {
  if (posix_memalign(data, 64, bytes) != 0) return fail(ANYNPU_OUT_OF_MEMORY, "malloc failed");
  return ANYNPU_OK;
}

static anynpu_status release(void* data, size_t bytes) {
  free(data);
  return ANYNPU_OK;
}

static anynpu_status copy(void* to, const void* from, size_t bytes, anynpu_copy_kind kind,
                          anynpu_stream* stream) {
  memcpy(to, from, bytes);
  return ANYNPU_OK;
}

static anynpu_status set_bytes(void* to, uint8_t value, size_t bytes, anynpu_stream* stream) {
  memset(to, value, bytes);
  return ANYNPU_OK;
}

/* ---- Streams and events: with no work ever pending, there is nothing to wait for ---- */

struct anynpu_event {
  struct timespec time;
};

static anynpu_status stream_create(int32_t high_priority, anynpu_stream** stream) {
  return allocate(1, (void**)stream);
}

static anynpu_status event_create(int32_t timing, anynpu_event** event) {
  return allocate(sizeof **event, (void**)event);
}

static anynpu_status stream_destroy(anynpu_stream* stream) { return release(stream, 0); }
static anynpu_status event_destroy(anynpu_event* event) { return release(event, 0); }
static anynpu_status device_synchronize(void) { return ANYNPU_OK; }
static anynpu_status stream_synchronize(anynpu_stream* stream) { return ANYNPU_OK; }
static anynpu_status event_synchronize(anynpu_event* event) { return ANYNPU_OK; }
static anynpu_status wait_event(anynpu_stream* stream, anynpu_event* event) { return ANYNPU_OK; }

static anynpu_status stream_query(anynpu_stream* stream, int32_t* done) {
  *done = 1;
  return ANYNPU_OK;
}

static anynpu_status event_query(anynpu_event* event, int32_t* done) {
  *done = 1;
  return ANYNPU_OK;
}

static anynpu_status event_record(anynpu_event* event, anynpu_stream* stream) {
  clock_gettime(CLOCK_MONOTONIC, &event->time);
  return ANYNPU_OK;
}

static anynpu_status event_elapsed_ms(anynpu_event* start, anynpu_event* end, float* ms) {
  *ms = (float)(end->time.tv_sec - start->time.tv_sec) * 1e3F +
        (float)(end->time.tv_nsec - start->time.tv_nsec) / 1e6F;
  return ANYNPU_OK;
}

static const anynpu_runtime_table runtime = {.size = sizeof runtime,
                                             .device_count = device_count,
                                             .device_info = device_info,
                                             .set_device = set_device,
                                             .get_device = get_device,
                                             .device_synchronize = device_synchronize,
                                             .device_alloc = allocate,
                                             .device_free = release,
                                             .pinned_alloc = allocate,
                                             .pinned_free = release,
                                             .copy = copy,
                                             .set_bytes = set_bytes,
                                             .stream_create = stream_create,
                                             .stream_destroy = stream_destroy,
                                             .stream_query = stream_query,
                                             .stream_synchronize = stream_synchronize,
                                             .stream_wait_event = wait_event,
                                             .event_create = event_create,
                                             .event_destroy = event_destroy,
                                             .event_record = event_record,
                                             .event_query = event_query,
                                             .event_synchronize = event_synchronize,
                                             .event_elapsed_ms = event_elapsed_ms};

/* ---- Ops ---- */

/* The number of elements of a contiguous float32 tensor, and -1 for any other. */
static int64_t dense_floats(const anynpu_tensor* tensor) {
  int64_t count = 1;
  for (int dim = tensor->dims - 1; dim >= 0; --dim) {
    if (tensor->shape[dim] != 1 && tensor->strides[dim] != count) return -1;
    count *= tensor->shape[dim];
  }
  return tensor->dtype == ANYNPU_FLOAT32 ? count : -1;
}

/* The host has checked the op against its row of the op table, and will try this kernel on known
 * answers before it relies on it. */
static int supports(const anynpu_op* op) {
  return op->kind == ANYNPU_OP_ELTWISE && op->reduce == ANYNPU_SUM && op->input_count == 2 &&
         op->scalar_count == 0 && dense_floats(&op->inputs[0]) >= 0 &&
         dense_floats(&op->inputs[1]) >= 0 && dense_floats(&op->outputs[0]) >= 0;
}

static anynpu_status launch(const anynpu_op* op, const anynpu_call* call) {
  const float* a = op->inputs[0].data;
  const float* b = op->inputs[1].data;
  float* sum = op->outputs[0].data;
  const int64_t count = dense_floats(&op->outputs[0]);
  for (int64_t i = 0; i < count; ++i) sum[i] = a[i] + b[i];
  return ANYNPU_OK;
}

static const anynpu_ops_table ops = {.size = sizeof ops, .supports = supports, .launch = launch};

/* ---- The plugin ---- */

static const anynpu_option options[] = {{.name = "devices", .type = ANYNPU_OPTION_INTEGER}};

static anynpu_status init(const anynpu_host* host) {
  const char* option = host->option(host, "devices");
  const long count = option != NULL ? strtol(option, NULL, 10) : 1;
  if (count < 1 || count > 64) return fail(ANYNPU_INVALID_ARGUMENT, "devices must be 1 to 64");
  devices = (int32_t)count;
  return ANYNPU_OK;
}

static const char* last_error(void) { return error_text; }
static const char* describe(void) { return "SDK: none\n"; }

const anynpu_plugin* anynpu_get_plugin(void) {
  static const anynpu_plugin plugin = {.abi_major = ANYNPU_ABI_MAJOR,
                                       .abi_minor = ANYNPU_ABI_MINOR,
                                       .size = sizeof plugin,
                                       .name = "example",
                                       .options = options,
                                       .option_count = sizeof options / sizeof *options,
                                       .init = init,
                                       .last_error = last_error,
                                       .describe = describe,
                                       .runtime = &runtime,
                                       .ops = &ops};
  return &plugin;
}
