file(GLOB sources CONFIGURE_DEPENDS *.cpp kernels/*.cpp)
anynpu_add_plugin(cambricon ${sources} sdk/sdk.cpp)
target_include_directories(anynpu_cambricon PRIVATE ${PROJECT_SOURCE_DIR})
target_link_libraries(anynpu_cambricon PRIVATE anynpu_boost_dll)

set(ANYNPU_CHECK_NEUWARE "" CACHE STRING
    "Folders with Neuware's headers, against which the build checks the plugin's declarations")
if(ANYNPU_CHECK_NEUWARE)
  file(CONFIGURE OUTPUT header_check.cpp CONTENT "#include \"plugins/cambricon/sdk/check.h\"\n")
  add_library(check_neuware OBJECT ${CMAKE_CURRENT_BINARY_DIR}/header_check.cpp)
  target_include_directories(check_neuware PRIVATE ${PROJECT_SOURCE_DIR})
  target_include_directories(check_neuware SYSTEM PRIVATE ${ANYNPU_CHECK_NEUWARE})
  target_link_libraries(check_neuware PRIVATE anynpu::abi anynpu_boost_dll)
endif()
