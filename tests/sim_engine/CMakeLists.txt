# The engine under the SDK simulators. It knows no vendor and shares no code with the product.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_library(sim_engine SHARED ${sources})
target_include_directories(sim_engine PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(sim_engine PUBLIC Threads::Threads)
# Its threads outlive any dlclose.
target_link_options(sim_engine PRIVATE LINKER:-z,nodelete)
set_property(TARGET sim_engine PROPERTY LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim)
set_property(SOURCE tensor.cpp PROPERTY COMPILE_OPTIONS -fopenmp-simd)
