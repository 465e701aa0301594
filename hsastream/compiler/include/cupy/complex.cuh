// CuPy's name for Thrust's type. Its functions are found through their arguments.
#pragma once
#include <thrust/complex.h>
using thrust::complex;
