find_package(hwy CONFIG REQUIRED)
find_package(dnnl CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

# A target of its own, because the transport's tests link it directly.
file(GLOB transport_sources CONFIGURE_DEPENDS comm/*.cpp simd/reduce*.cpp)
add_library(anynpu_cpu_transport OBJECT ${transport_sources})
anynpu_compile_by_folder(anynpu_cpu_transport)
set_target_properties(anynpu_cpu_transport PROPERTIES CXX_VISIBILITY_PRESET hidden)
target_include_directories(anynpu_cpu_transport PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(anynpu_cpu_transport PUBLIC anynpu::abi Boost::headers hwy::hwy)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(REMOVE_ITEM sources ${transport_sources})
set_property(SOURCE simd/reduce.cpp fused/all_gather_matmul.cpp mx/int8_product.cpp runtime.cpp
             PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
anynpu_add_plugin(cpu ${sources})
target_include_directories(anynpu_cpu PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(anynpu_cpu PRIVATE anynpu_cpu_transport hwy::hwy DNNL::dnnl OpenMP::OpenMP_CXX)
