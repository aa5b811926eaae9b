find_package(hwy CONFIG REQUIRED)

anynpu_add_test(cpu_kernels_test kernels_test.cpp)
# Highway's shared library holds the choice of SIMD target, so the test can make it for the plugin.
target_link_libraries(cpu_kernels_test PRIVATE hwy::hwy)
add_dependencies(cpu_kernels_test anynpu_cpu)
# These kernels' only threads are OpenMP's, which ThreadSanitizer can't follow.
if(NOT ANYNPU_SANITIZE STREQUAL "thread")
  anynpu_sanitize_test(cpu_kernels_test)
endif()
