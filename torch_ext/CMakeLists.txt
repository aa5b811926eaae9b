find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

# Ask the torch that this Python imports; its CMake package would also demand CUDA's toolkit.
execute_process(
  COMMAND ${Python_EXECUTABLE} -c
          "import os, torch; print(torch.__version__, os.path.dirname(torch.__file__), sep=';')"
  OUTPUT_VARIABLE torch_facts OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
list(GET torch_facts 0 torch_version)
list(GET torch_facts 1 torch_dir)
file(REAL_PATH ${torch_dir} torch_dir)
# conda-forge keeps the headers in the environment's own include folder. Those anywhere else
# belong to another torch.
find_path(TORCH_INCLUDE_DIR ATen/ATen.h HINTS ${torch_dir}/include ${torch_dir}/../../../../include
          NO_DEFAULT_PATH REQUIRED)
find_path(PYBIND11_INCLUDE_DIR pybind11/pybind11.h HINTS ${TORCH_INCLUDE_DIR} NO_CMAKE_PATH REQUIRED)

add_library(anynpu_libtorch INTERFACE)
target_include_directories(anynpu_libtorch SYSTEM INTERFACE
  ${TORCH_INCLUDE_DIR} ${TORCH_INCLUDE_DIR}/torch/csrc/api/include ${PYBIND11_INCLUDE_DIR})
target_include_directories(anynpu_libtorch INTERFACE csrc)
target_compile_definitions(anynpu_libtorch INTERFACE USE_DISTRIBUTED AT_PER_OPERATOR_HEADERS)
target_link_libraries(anynpu_libtorch INTERFACE
  anynpu::core ${torch_dir}/lib/libc10.so ${torch_dir}/lib/libtorch_cpu.so)

# The ops and the backend.
file(GLOB sources CONFIGURE_DEPENDS csrc/*.cpp csrc/ops/*.cpp csrc/backend/*.cpp
                                    csrc/compat/*.cpp)
add_library(anynpu_torch SHARED ${sources})
anynpu_compile_by_folder(anynpu_torch)
# Its kernels have the names of their autograd wrappers.
set_property(SOURCE csrc/ops/matmul.cpp PROPERTY SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(anynpu_torch PUBLIC anynpu_libtorch)
anynpu_package_target(anynpu_torch lib)

function(anynpu_add_python_module name folder)
  file(GLOB_RECURSE sources CONFIGURE_DEPENDS ${folder}/*.cpp)
  if(NOT sources)
    return()
  endif()
  Python_add_library(${name} MODULE WITH_SOABI ${sources})
  set_target_properties(${name} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(${name} PRIVATE anynpu_torch ${torch_dir}/lib/libtorch_python.so)
  anynpu_package_target(${name} .)
endfunction()

anynpu_add_python_module(_C csrc/python)
anynpu_compile_by_folder(_C)
# Apart from _C, because loading it claims PrivateUse1.
anynpu_add_python_module(_device csrc/device)

anynpu_package_files(${CMAKE_CURRENT_SOURCE_DIR}/anynpu *.py *.pyi py.typed)
file(CONFIGURE OUTPUT ${ANYNPU_PACKAGE_DIR}/torch_version.txt CONTENT "${torch_version}\n")
install(FILES ${ANYNPU_PACKAGE_DIR}/torch_version.txt DESTINATION .)
