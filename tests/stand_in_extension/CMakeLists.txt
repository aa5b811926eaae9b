if(NOT ANYNPU_TORCH)
  return()
endif()

# It has torch_mlu's file name, under which anynpu looks for the stream method.
add_library(stand_in_extension SHARED extension.cpp)
target_link_libraries(stand_in_extension PRIVATE anynpu_libtorch)
target_compile_options(stand_in_extension PRIVATE -O0)
set_target_properties(stand_in_extension PROPERTIES
  OUTPUT_NAME torch_mlu LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/sim)
