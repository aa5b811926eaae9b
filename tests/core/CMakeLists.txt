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
