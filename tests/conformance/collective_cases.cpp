// Collectives. Every rank can work out what every other one holds.
#include <cmath>

#include "target.h"

namespace anynpu::conformance {
namespace {

enum class Form : uint8_t { kEven, kUneven, kInPlace, kApart, kEmpty };
constexpr auto kFormNames =
    std::to_array<std::string_view>({"", ", uneven", ", in place", ", parts apart", ", empty"});

struct CollectiveCase {
  anynpu_collective_kind kind;
  anynpu_dtype dtype = ANYNPU_FLOAT32;
  anynpu_reduce_op op = ANYNPU_SUM;
  Form form = Form::kEven;
  size_t count = 67;
  // Changes what a rank puts into a reduction.
  std::function<void(int rank, Values&)> edit;
  std::string note;
};

bool reduces(anynpu_collective_kind kind) {
  return kind == ANYNPU_ALL_REDUCE || kind == ANYNPU_REDUCE || kind == ANYNPU_REDUCE_SCATTER;
}
bool has_parts(anynpu_collective_kind kind) { return kind >= ANYNPU_ALL_GATHER; }

class CollectiveCheck {
 public:
  CollectiveCheck(Target& target, const CollectiveCase& spec)
      : target_(target),
        spec_(spec),
        arena_(target.fresh_arena()),
        me_(target.rank),
        root_(target.size - 1),
        stored_(reduces(spec.kind) ? spec.dtype : ANYNPU_UINT8) {}

  void run() {
    describe_buffers();
    const auto kind = spec_.kind;
    const bool rooted = kind == ANYNPU_BROADCAST || kind == ANYNPU_REDUCE ||
                        kind == ANYNPU_GATHER || kind == ANYNPU_SCATTER;
    const auto send = spans_of(send_);
    const auto recv = spans_of(recv_);
    const Collective collective{.kind = kind,
                                .dtype = spec_.dtype,
                                .reduce = spec_.op,
                                .root = rooted ? root_ : 0,
                                .factor = factor(me_),
                                .send = send.empty() ? nullptr : send.data(),
                                .recv = recv.empty() ? nullptr : recv.data()};
    const bool uneven = kind == ANYNPU_ALL_TO_ALL || (spec_.form == Form::kUneven && root_ > 0);
    arena_.run([&] { target_.run(collective, uneven); });
  }

 private:
  static double factor(int rank) { return rank % 2 == 0 ? 0.5 : 2; }

  // What `from` has for `to`. Data that is only moved is made of bytes.
  [[nodiscard]] Values data(int from, int to) const {
    const int key = spec_.kind == ANYNPU_REDUCE_SCATTER ? to : from + to;
    size_t count = spec_.form == Form::kEmpty ? 0 : spec_.count;
    if (spec_.form == Form::kUneven) count = key % 3 == 1 ? 0 : count + (5 * key);
    if (!reduces(spec_.kind)) {
      return random_values(spec_.dtype == ANYNPU_BOOL ? ANYNPU_BOOL : ANYNPU_UINT8,
                           count * size_of(spec_.dtype), (from * 1000) + to);
    }
    Values values = small_values(spec_.dtype, spec_.op, count, from, to);
    if (spec_.edit) spec_.edit(from, values);
    return values;
  }

  [[nodiscard]] std::vector<Values> from_each(int to) const {
    std::vector<Values> all(target_.size);
    for (int from = 0; from < target_.size; ++from) all[from] = data(from, to);
    return all;
  }
  [[nodiscard]] std::vector<Values> for_each_rank() const {
    std::vector<Values> all(target_.size);
    for (int to = 0; to < target_.size; ++to) all[to] = data(me_, to);
    return all;
  }

  std::vector<Tensor> allocate(const std::vector<Values>& parts) {
    int64_t total = 0;
    for (const Values& part : parts) total += std::ssize(part);
    const Tensor whole = arena_.tensor(stored_, {total});
    std::vector<Tensor> tensors;
    tensors.reserve(parts.size());
    for (int64_t start = 0; const Values& part : parts) {
      const int64_t length = std::ssize(part);
      tensors.push_back(spec_.form == Form::kApart ? arena_.tensor(stored_, {length})
                                                   : slice(whole, 0, start, length));
      start += length;
    }
    return tensors;
  }
  void sends(const std::vector<Values>& parts) {
    send_ = allocate(parts);
    for (size_t i = 0; i < parts.size(); ++i) arena_.write(send_[i], parts[i]);
  }
  void receives(const std::vector<Values>& parts) {
    recv_ = allocate(parts);
    for (size_t i = 0; i < parts.size(); ++i) arena_.expect(recv_[i], {parts[i]});
  }
  void receives_reduction(int part) {
    std::vector<double> factors;
    for (int rank = 0; rank < target_.size && spec_.op == ANYNPU_PREMUL_SUM; ++rank) {
      factors.push_back(factor(rank));
    }
    const Values result = fold(from_each(part), spec_.dtype, spec_.op, factors);
    recv_ = spec_.form == Form::kInPlace ? std::vector{send_[part]} : allocate({result});
    arena_.expect(recv_[0], within_rounding(result, spec_.dtype, spec_.op == ANYNPU_AVG ? 1 : 0.5));
  }

  void describe_buffers() {
    switch (spec_.kind) {
      case ANYNPU_BROADCAST:
        receives({data(root_, 0)});
        if (me_ == root_) arena_.write(recv_[0], data(root_, 0));
        break;
      case ANYNPU_ALL_REDUCE:
      case ANYNPU_REDUCE:
        sends({data(me_, 0)});
        if (spec_.kind == ANYNPU_ALL_REDUCE || me_ == root_) receives_reduction(0);
        break;
      case ANYNPU_REDUCE_SCATTER:
        sends(for_each_rank());
        receives_reduction(me_);
        break;
      case ANYNPU_ALL_GATHER:
      case ANYNPU_GATHER:
        sends({data(me_, 0)});
        if (spec_.kind == ANYNPU_ALL_GATHER || me_ == root_) receives(from_each(0));
        if (spec_.form == Form::kInPlace) arena_.write(send_[0] = recv_[me_], data(me_, 0));
        break;
      case ANYNPU_SCATTER:
        if (me_ == root_) sends(for_each_rank());
        receives({data(root_, me_)});
        break;
      case ANYNPU_ALL_TO_ALL:
        sends(for_each_rank());
        receives(from_each(me_));
        break;
      case ANYNPU_BARRIER:
        break;
    }
  }

  [[nodiscard]] std::vector<Span> spans_of(const std::vector<Tensor>& tensors) const {
    std::vector<Span> spans;
    spans.reserve(tensors.size());
    for (const Tensor& t : tensors)
      spans.push_back({t.data, extent_bytes(t) / size_of(spec_.dtype)});
    return spans;
  }

  Target& target_;
  const CollectiveCase& spec_;
  Arena& arena_;
  int me_;
  int root_;
  anynpu_dtype stored_;
  std::vector<Tensor> send_;
  std::vector<Tensor> recv_;
};

void check(Section& section, Target& target, const CollectiveCase& spec) {
  // The host asks the other plugins for none of these.
  const bool rooted_parts = spec.kind == ANYNPU_GATHER || spec.kind == ANYNPU_SCATTER;
  const bool needs_any_layout = spec.form == Form::kApart || spec.form == Form::kEmpty ||
                                (spec.form == Form::kUneven && rooted_parts);
  if (needs_any_layout && !target.takes_any_layout()) return;
  section.check(std::format("{} {}[{}]{}{}{}", name_of(spec.kind), name_of(spec.dtype), spec.count,
                            reduces(spec.kind) ? std::format(" {}", name_of(spec.op)) : "",
                            kFormNames.at(static_cast<size_t>(spec.form)), spec.note),
                [&] { CollectiveCheck(target, spec).run(); });
}

void check_forms(Section& section, Target& target, CollectiveCase spec) {
  const bool has_in_place = reduces(spec.kind) || spec.kind == ANYNPU_ALL_GATHER;
  for (const Form form : {Form::kEven, Form::kUneven, Form::kInPlace, Form::kApart, Form::kEmpty}) {
    spec.form = form;
    if (form == Form::kInPlace && !has_in_place) continue;
    if ((form == Form::kUneven || form == Form::kApart) && !has_parts(spec.kind)) continue;
    check(section, target, spec);
  }
}

void check_hard_values(Section& section, Target& target, anynpu_collective_kind kind) {
  const auto add_nan = [](int rank, Values& values) { values[rank % values.size()] = NAN; };
  for (const anynpu_dtype dtype : kMatmulDtypes) {
    for (const anynpu_reduce_op op : {ANYNPU_MIN, ANYNPU_MAX}) {
      check(section, target,
            {.kind = kind, .dtype = dtype, .op = op, .edit = add_nan, .note = ", with NaN"});
    }
  }
  const auto enlarge = [](int /*rank*/, Values& values) {
    for (Number& value : values) value += 0x1p55L;
  };
  for (const anynpu_reduce_op op : {ANYNPU_SUM, ANYNPU_AVG, ANYNPU_MAX}) {
    check(section, target,
          {.kind = kind, .dtype = ANYNPU_INT64, .op = op, .edit = enlarge, .note = ", past 2^53"});
  }
  check(section, target,
        {.kind = kind,
         .dtype = ANYNPU_FLOAT16,
         .op = ANYNPU_AVG,
         .edit = [](int /*rank*/, Values& values) { values[0] = 60000; },
         .note = ", whose sum overflows"});
}

// Rounding makes the order of a sum visible, and all ranks must get one result, every time.
void check_same_bits(Target& target, anynpu_dtype dtype) {
  constexpr int64_t kCount = 1001;
  Arena& arena = target.fresh_arena();
  Expected sum{Values(kCount), Values(kCount)};
  for (int rank = 0; rank < target.size; ++rank) {
    accumulate(sum, {random_values(dtype, kCount, rank)}, 1, dtype);
  }
  for (Number& slack : sum.slack) slack += target.size * target.size * epsilon(dtype);
  const Tensor input = arena.tensor(dtype, {kCount}, random_values(dtype, kCount, target.rank));
  const std::array outputs{arena.tensor(dtype, {kCount}), arena.tensor(dtype, {kCount})};
  for (const Tensor& output : outputs) arena.expect(output, sum);
  const Span send{input.data, kCount};
  const std::array recv{Span{outputs[0].data, kCount}, Span{outputs[1].data, kCount}};
  arena.run([&] {
    for (const Span& part : recv) {
      target.run({.kind = ANYNPU_ALL_REDUCE, .dtype = dtype, .send = &send, .recv = &part}, false);
    }
    if (target.rank != 0) set_bytes(target.context, recv[1].data, 0, extent_bytes(outputs[1]));
    target.run({.kind = ANYNPU_BROADCAST, .dtype = dtype, .recv = &recv[1]}, false);
  });
  require(arena.result(outputs[0]) == arena.result(outputs[1]),
          "the sum differs from rank 0's second one");
}

}  // namespace

void check_collectives(Section& section, Target& target, bool all_dtypes) {
  check(section, target, {.kind = ANYNPU_BARRIER, .dtype = ANYNPU_UINT8, .count = 0});
  for (size_t k = ANYNPU_BROADCAST; k < kCollectiveNames.size(); ++k) {
    const auto kind = static_cast<anynpu_collective_kind>(k);
    check_forms(section, target, {kind});
    check(section, target, {.kind = kind, .count = 1});
    if (reduces(kind)) {
      check_forms(section, target, {kind, ANYNPU_FLOAT16, ANYNPU_AVG});
      check_forms(section, target, {kind, ANYNPU_BFLOAT16, ANYNPU_PREMUL_SUM});
      check_forms(section, target, {kind, ANYNPU_INT32, ANYNPU_BXOR});
    }
    if (!all_dtypes) continue;
    check(section, target,
          {.kind = kind, .count = (reduces(kind) ? 300'007U : 60'007U) / target.size});
    if (reduces(kind)) {
      for (const auto& [dtype, op] : all_reductions()) check(section, target, {kind, dtype, op});
      check_hard_values(section, target, kind);
      continue;
    }
    for (size_t d = 0; d < kDtypes.size(); ++d) {
      check(section, target, {kind, static_cast<anynpu_dtype>(d)});
    }
  }
  for (const anynpu_dtype dtype : {ANYNPU_BFLOAT16, ANYNPU_FLOAT32}) {
    section.check(std::format("all_reduce {} gives the same bits", name_of(dtype)),
                  [&] { check_same_bits(target, dtype); });
  }
}

}  // namespace anynpu::conformance
