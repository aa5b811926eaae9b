find_package(hwy CONFIG REQUIRED)

anynpu_add_test(cpu_gemm_test matmul_test.cpp)
target_link_libraries(cpu_gemm_test PRIVATE hwy::hwy)
add_dependencies(cpu_gemm_test anynpu_cpu)
