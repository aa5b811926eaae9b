set(paths CPU_PLUGIN="$<TARGET_FILE:anynpu_cpu>" CORE_LIBRARY="$<TARGET_FILE:anynpu_core>")

file(GLOB sources CONFIGURE_DEPENDS *_test.cpp)
anynpu_add_test(core_test ${sources})
target_compile_definitions(core_test PRIVATE ${paths})
anynpu_sanitize_test(core_test)

foreach(major 1 2)
  add_library(fake_${major}_0 MODULE fake_plugin.cpp)
  target_link_libraries(fake_${major}_0 PRIVATE anynpu::abi anynpu_boost_dll)
  target_compile_definitions(fake_${major}_0 PRIVATE ${paths} FAKE_MAJOR=${major})
  target_compile_definitions(core_test PRIVATE FAKE_${major}_0="$<TARGET_FILE:fake_${major}_0>")
  add_dependencies(core_test anynpu_cpu fake_${major}_0)
endforeach()

# For the test of rows that the table does not have.
target_include_directories(core_test PRIVATE ${PROJECT_SOURCE_DIR}/core/src)

# The example plugin, built against the header of ABI 1.1.
add_library(example_1_1 MODULE ${PROJECT_SOURCE_DIR}/examples/plugin/example.c)
target_include_directories(example_1_1 PRIVATE ${PROJECT_SOURCE_DIR}/tests/data/abi-1.1)
target_compile_options(example_1_1 PRIVATE -Wno-unused-parameter)
file(GENERATE OUTPUT ${PROJECT_BINARY_DIR}/configs/example-1.1.yaml CONTENT
     "plugin: example\nplugins: {example: {library: $<TARGET_FILE:example_1_1>}}\n")
add_test(NAME conformance_abi_1_1
         COMMAND anynpu-conformance ${PROJECT_BINARY_DIR}/configs/example-1.1.yaml --ranks 1)

# For tests/python/test_reference.py.
add_executable(print_samples print_samples.cpp)
target_link_libraries(print_samples PRIVATE anynpu::core)
