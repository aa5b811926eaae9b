# Built and installed with or without the tests, for people who have the hardware.
file(GLOB cases CONFIGURE_DEPENDS ${CMAKE_CURRENT_LIST_DIR}/*.cpp)
list(FILTER cases EXCLUDE REGEX "/(main|suite)\\.cpp$")
add_library(conformance_cases STATIC ${cases})
target_link_libraries(conformance_cases PUBLIC anynpu::core)
target_compile_options(conformance_cases PUBLIC -O1)
set_target_properties(conformance_cases PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)

add_executable(anynpu-conformance
  ${CMAKE_CURRENT_LIST_DIR}/main.cpp ${CMAKE_CURRENT_LIST_DIR}/suite.cpp)
target_link_libraries(anynpu-conformance PRIVATE conformance_cases)
anynpu_package_target(anynpu-conformance bin)
