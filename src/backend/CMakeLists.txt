tine_add_part(backend SOURCES engine.c host_sampler.c problem.c registry.c split.c work.c)
tine_add_part(ref SOURCES ref/attention.c ref/backend.c ref/delta.c ref/experts.c ref/ops.c)
add_subdirectory(cpu)
add_subdirectory(cuda)
