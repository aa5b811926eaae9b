find_package(yaml-cpp CONFIG REQUIRED)
find_package(nlohmann_json CONFIG REQUIRED)

# The ABI with its op table, and the header-only kit: all that a plugin needs.
add_library(anynpu_abi INTERFACE)
add_library(anynpu::abi ALIAS anynpu_abi)
target_include_directories(anynpu_abi INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/abi>
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/kit> $<INSTALL_INTERFACE:include>)
target_compile_features(anynpu_abi INTERFACE cxx_std_20)

add_library(anynpu_boost_dll INTERFACE)
target_link_libraries(anynpu_boost_dll INTERFACE Boost::headers ${CMAKE_DL_LIBS})
target_compile_definitions(anynpu_boost_dll INTERFACE BOOST_DLL_USE_STD_FS)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS src/*.cpp)
add_library(anynpu_core SHARED ${sources})
add_library(anynpu::core ALIAS anynpu_core)
anynpu_compile_by_folder(anynpu_core)
target_include_directories(anynpu_core
  PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> PRIVATE src)
# In a unity build, GCC takes each source file for a header.
target_compile_options(anynpu_core PRIVATE $<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>)
target_link_libraries(anynpu_core
  PUBLIC anynpu_abi Threads::Threads
  PRIVATE anynpu_boost_dll yaml-cpp::yaml-cpp nlohmann_json::nlohmann_json)

set_property(TARGET anynpu_abi PROPERTY EXPORT_NAME abi)
set_property(TARGET anynpu_core PROPERTY EXPORT_NAME core)
anynpu_package_target(anynpu_core lib EXPORT anynpu)
install(TARGETS anynpu_abi EXPORT anynpu)
install(DIRECTORY abi/anynpu kit/anynpu include/anynpu DESTINATION include)
install(EXPORT anynpu NAMESPACE anynpu:: FILE anynpuTargets.cmake DESTINATION lib/cmake/anynpu)
include(CMakePackageConfigHelpers)
write_basic_package_version_file(anynpuConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_SOURCE_DIR}/cmake/anynpuConfig.cmake
              ${CMAKE_CURRENT_BINARY_DIR}/anynpuConfigVersion.cmake
        DESTINATION lib/cmake/anynpu)
