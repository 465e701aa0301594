// The host function that apache-tvm-ffi's cubin launcher needs for each kernel.
#define TVM_FFI_CUBIN_LAUNCHER_USE_DRIVER_API 1
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/cuda/cubin_launcher.h>
#include <tvm/ffi/function.h>

namespace ffi = tvm::ffi;

// These are never freed, as the driver may be gone by the time that destructors run.
static ffi::CubinKernel *kernel;
static CUstream stream;

static void load(ffi::Bytes cubin, int64_t handle) {
    auto *module = new ffi::CubinModule(*new ffi::Bytes(cubin));
    kernel = new ffi::CubinKernel(module->GetKernel("saxpy"));
    stream = reinterpret_cast<CUstream>(handle);
}

static void saxpy(float a, ffi::TensorView x, ffi::TensorView y, int n) {
    void *from = x.data_ptr(), *to = y.data_ptr();
    void *arguments[] = {&a, &from, &to, &n};
    TVM_FFI_CHECK_CUBIN_LAUNCHER_CUDA_ERROR(
        kernel->Launch(arguments, ffi::dim3(1), ffi::dim3(n), stream));
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(load, load);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(saxpy, saxpy);
