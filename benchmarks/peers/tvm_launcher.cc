// The host function that apache-tvm-ffi's cubin launcher needs for each kernel.
#define TVM_FFI_CUBIN_LAUNCHER_USE_DRIVER_API 1
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/extra/c_env_api.h>
#include <tvm/ffi/extra/cuda/cubin_launcher.h>
#include <tvm/ffi/function.h>

namespace ffi = tvm::ffi;

// These are never freed, as the driver may be gone by the time that destructors run.
static ffi::CubinKernel *kernel;
static CUstream stream;

static void load(ffi::Bytes cubin, ffi::String name, int64_t handle) {
    auto *module = new ffi::CubinModule(*new ffi::Bytes(cubin));
    kernel = new ffi::CubinKernel(module->GetKernel(name.c_str()));
    stream = reinterpret_cast<CUstream>(handle);
}

static void saxpy(float a, ffi::TensorView x, ffi::TensorView y, int n) {
    void *from = x.data_ptr(), *to = y.data_ptr();
    void *arguments[] = {&a, &from, &to, &n};
    TVM_FFI_CHECK_CUBIN_LAUNCHER_CUDA_ERROR(
        kernel->Launch(arguments, ffi::dim3(1), ffi::dim3(n), stream));
}

// On the current stream of the tensors' library, which tvm-ffi notes as it takes them in.
static void add(ffi::TensorView x, ffi::TensorView y, ffi::TensorView out, int n) {
    void *first = x.data_ptr(), *second = y.data_ptr(), *sum = out.data_ptr();
    void *arguments[] = {&first, &second, &sum, &n};
    DLDevice device = x.device();
    auto current = static_cast<CUstream>(TVMFFIEnvGetStream(device.device_type, device.device_id));
    TVM_FFI_CHECK_CUBIN_LAUNCHER_CUDA_ERROR(
        kernel->Launch(arguments, ffi::dim3((n + 255) / 256), ffi::dim3(256), current));
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(add, add);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(load, load);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(saxpy, saxpy);
