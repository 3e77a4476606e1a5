/* The back ends of this build. */
#include "backend/backend.h"

const tn_backend *tn_backend_for(tine_device device) {
    switch (device) {
    case TINE_DEVICE_REF:
        return &tn_ref_backend;
    case TINE_DEVICE_CPU:
        return &tn_cpu_backend;
#ifdef TINE_WITH_CUDA
    case TINE_DEVICE_CUDA:
        return &tn_cuda_backend;
#endif
    default:
        return NULL;
    }
}
