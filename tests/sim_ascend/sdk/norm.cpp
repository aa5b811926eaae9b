// Normalisation: in libopapi.so in CANN 8, libopapi_nn.so in CANN 9.
#include "sim_engine/norm.h"

#include "sim_ascend/sdk/aclnn.h"

namespace sim::cann {
namespace {

void require_like(const View& tensor, Type type, const Dims& shape) {
  require(tensor.type == type && tensor.shape == shape && tensor.is_contiguous(),
          "a tensor has the wrong type or shape, or has strides");
}

void require_norm(const View& x, const View& gamma, const View& rstd) {
  require(chip() != Chip::k910, "the 910 has no such operator", Fault::kUnsupported);
  require(is_half(x.type) || x.type == Type::kFloat32, "expected float16, bfloat16 or float32");
  require(x.shape.size() == 2 && x.is_contiguous(), "the simulator takes a contiguous matrix");
  require(count_of(x.shape) > 0, "empty tensors are not supported");
  require_like(gamma, gamma.type == Type::kFloat32 ? gamma.type : x.type, {x.shape[1]});
  require_like(rstd, Type::kFloat32, {x.shape[0], 1});
}

}  // namespace

extern "C" {

int aclnnRmsNormGetWorkspaceSize(const void* x, const void* gamma, double eps, const void* y,
                                 const void* rstd, uint64_t* bytes, void** executor) {
  return plan("RmsNorm", bytes, executor, [&]() -> Launch {
    require_norm(view(x), view(gamma), view(rstd));
    require_like(view(y), view(x).type, view(x).shape);
    return [eps, views = std::array{view(x), view(gamma), view(y), view(rstd)}](AclStream& stream) {
      stream.enqueue([eps, in = views[0].tensor(), scale = views[1].tensor(),
                      out = views[2].tensor(),
                      inverse = views[3].tensor()] { rms_norm(in, scale, eps, out, inverse); });
    };
  });
}
SIM_ACLNN_LAUNCH(RmsNorm)

int aclnnRmsNormGradGetWorkspaceSize(const void* dy, const void* x, const void* rstd,
                                     const void* gamma, const void* dx, const void* dgamma,
                                     uint64_t* bytes, void** executor) {
  return plan("RmsNormGrad", bytes, executor, [&]() -> Launch {
    require_norm(view(x), view(gamma), view(rstd));
    for (const void* like_x : {dy, dx}) require_like(view(like_x), view(x).type, view(x).shape);
    require_like(view(dgamma), Type::kFloat32, view(gamma).shape);
    const std::array views{view(dy), view(x), view(rstd), view(gamma), view(dx), view(dgamma)};
    return [views](AclStream& stream) {
      std::vector<Tensor> t;
      t.reserve(views.size());
      for (const View& each : views) t.push_back(each.tensor());
      stream.enqueue([t] { rms_norm_grad(t[0], t[1], t[2], t[3], t[4], t[5]); });
    };
  });
}
SIM_ACLNN_LAUNCH(RmsNormGrad)

}  // extern "C"
}  // namespace sim::cann
