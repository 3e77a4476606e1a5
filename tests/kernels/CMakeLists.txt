add_library(kernel_compare OBJECT compare.c script.c seeded.c)
target_link_libraries(kernel_compare PRIVATE tine_test_support PkgConfig::CMOCKA)
tine_add_device_test(test_kernels DEVICES cpu cuda
  SOURCES test_kernels.c attention.c delta.c experts.c formats.c linear.c rows.c sources.c twin.c
    two_way.c)
tine_add_device_test(test_sampling DEVICES ref cpu cuda SOURCES test_sampling.c)
target_link_libraries(test_kernels PRIVATE kernel_compare)
target_link_libraries(test_sampling PRIVATE kernel_compare)
# Tables of cases leave out the options that they do not use.
set_source_files_properties(attention.c delta.c experts.c linear.c rows.c test_sampling.c two_way.c
  PROPERTIES COMPILE_OPTIONS -Wno-missing-field-initializers)
