find_package(hwy CONFIG REQUIRED)
find_package(dnnl CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
anynpu_add_plugin(cpu ${sources})
target_include_directories(anynpu_cpu PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(anynpu_cpu PRIVATE hwy::hwy DNNL::dnnl OpenMP::OpenMP_CXX)
