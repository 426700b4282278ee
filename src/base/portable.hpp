#pragma once

/// Marks a function that is compiled for the host and for the GPU, so that the two agree.
#ifdef __CUDACC__
#define HEADRACE_PORTABLE __host__ __device__ __forceinline__
#else
#define HEADRACE_PORTABLE inline
#endif
