# Compiler settings and the helpers that every folder uses.

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra -Wno-missing-field-initializers -fno-semantic-interposition)
if(ANYNPU_SANITIZE)
  set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1")
  add_compile_options(-fsanitize=${ANYNPU_SANITIZE} -fno-sanitize-recover=all
                      -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${ANYNPU_SANITIZE})
  # Instrumented SIMD kernels compile slowly, so only the baseline instruction set is built.
  add_compile_definitions(HWY_COMPILE_ONLY_STATIC)
  # So does std::format, in every file, so each target is compiled as one. Files whose private names
  # clash opt out.
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
endif()

find_package(Threads REQUIRED)
find_package(Boost 1.74 CONFIG REQUIRED)

# The build tree holds the Python package just as it is installed.
set(ANYNPU_PACKAGE_DIR ${PROJECT_BINARY_DIR}/python/anynpu)
set(CMAKE_INSTALL_RPATH "$ORIGIN;$ORIGIN/lib;$ORIGIN/../lib")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)

function(anynpu_add_subdirectories parent)
  file(GLOB lists CONFIGURE_DEPENDS ${parent}/*/CMakeLists.txt)
  foreach(list IN LISTS lists)
    cmake_path(GET list PARENT_PATH folder)
    add_subdirectory(${folder})
  endforeach()
endfunction()

# Compiles a target's files in one unit for each folder. PyTorch's headers and std::format take
# most of a file's time, and are then compiled once. Private names must be unique in a folder.
function(anynpu_compile_by_folder target)
  if(ANYNPU_SANITIZE OR NOT ANYNPU_UNITY)
    return()
  endif()
  set_target_properties(${target} PROPERTIES
    UNITY_BUILD ON UNITY_BUILD_MODE GROUP UNITY_BUILD_RELOCATABLE ON)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME name)
    set_property(SOURCE ${source} PROPERTY UNITY_GROUP ${name})
  endforeach()
endfunction()

# Puts a target in a folder of the package, in the build tree and when installed.
function(anynpu_package_target target folder)
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${ANYNPU_PACKAGE_DIR}/${folder}
    RUNTIME_OUTPUT_DIRECTORY ${ANYNPU_PACKAGE_DIR}/${folder})
  install(TARGETS ${target} ${ARGN} LIBRARY DESTINATION ${folder} RUNTIME DESTINATION ${folder})
endfunction()

# The same for source files, which keep their path relative to `base`.
function(anynpu_package_files base)
  list(TRANSFORM ARGN PREPEND ${base}/)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${base} ${ARGN})
  foreach(file IN LISTS files)
    cmake_path(GET file PARENT_PATH folder)
    file(MAKE_DIRECTORY ${ANYNPU_PACKAGE_DIR}/${folder})
    file(CREATE_LINK ${base}/${file} ${ANYNPU_PACKAGE_DIR}/${file} SYMBOLIC)
    install(FILES ${base}/${file} DESTINATION ./${folder})
  endforeach()
endfunction()

# Builds libanynpu_<name>.so, with anynpu_get_plugin as its only exported symbol.
function(anynpu_add_plugin name)
  add_library(anynpu_${name} MODULE ${ARGN})
  set_target_properties(anynpu_${name} PROPERTIES CXX_VISIBILITY_PRESET hidden)
  target_link_libraries(anynpu_${name} PRIVATE anynpu::abi Threads::Threads)
  target_link_options(anynpu_${name} PRIVATE
    LINKER:--version-script=${PROJECT_SOURCE_DIR}/cmake/plugin.map)
  anynpu_package_target(anynpu_${name} lib/plugins)
  set_property(TARGET anynpu_${name} PROPERTY INSTALL_RPATH "$ORIGIN/..")
endfunction()

# One GoogleTest program, run by CTest as one test.
function(anynpu_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE anynpu::core GTest::gmock GTest::gtest_main)
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  if(NOT ANYNPU_SANITIZE)
    target_compile_options(${name} PRIVATE -O1)
  endif()
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 600)
endfunction()
