find_package(hwy CONFIG REQUIRED)

anynpu_add_test(cpu_gemm_test matmul_test.cpp)
target_link_libraries(cpu_gemm_test PRIVATE hwy::hwy)
add_dependencies(cpu_gemm_test anynpu_cpu)

# A program of its own, because it replaces two of oneDNN's functions for the plugin that it loads.
find_package(dnnl CONFIG REQUIRED)
anynpu_add_test(cpu_onednn_test onednn_test.cpp)
set_target_properties(cpu_onednn_test PROPERTIES ENABLE_EXPORTS ON)
target_link_libraries(cpu_onednn_test PRIVATE DNNL::dnnl ${CMAKE_DL_LIBS})
add_dependencies(cpu_onednn_test anynpu_cpu)
