find_package(hwy CONFIG REQUIRED)

anynpu_add_test(cpu_kernels_test kernels_test.cpp)
# Highway's shared library holds the choice of SIMD target, so the test can make it for the plugin.
target_link_libraries(cpu_kernels_test PRIVATE hwy::hwy)
add_dependencies(cpu_kernels_test anynpu_cpu)
# ThreadSanitizer does not see OpenMP's barriers.
if(NOT ANYNPU_SANITIZE STREQUAL "thread")
  set_tests_properties(cpu_kernels_test PROPERTIES LABELS sanitized)
endif()
