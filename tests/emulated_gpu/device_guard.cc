// PyTorch enters a device guard around most calls, and its CPU build has none for CUDA.
#include <c10/core/impl/DeviceGuardImplInterface.h>

namespace {

struct OnlyDevice : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  c10::Device getDevice() const override { return {c10::DeviceType::CUDA, 0}; }
};

c10::impl::DeviceGuardImplRegistrar registrar(c10::DeviceType::CUDA, new OnlyDevice);

}  // namespace
