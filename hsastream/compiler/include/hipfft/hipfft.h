/* The element types of hipFFT, which kernels use. Its functions are for the host. */
#pragma once
#include <hip/hip_complex.h>
typedef float hipfftReal;
typedef double hipfftDoubleReal;
typedef hipFloatComplex hipfftComplex;
typedef hipDoubleComplex hipfftDoubleComplex;
