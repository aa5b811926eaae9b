foreach(config ${PROJECT_SOURCE_DIR}/configs/cpu.yaml
               ${PROJECT_BINARY_DIR}/configs/ascend-sim.yaml
               ${PROJECT_BINARY_DIR}/configs/cambricon-sim.yaml)
  cmake_path(GET config STEM name)
  add_test(NAME conformance_${name} COMMAND anynpu-conformance ${config})
  add_test(NAME init_all_${name} COMMAND init_all ${config})
  set_tests_properties(conformance_${name} init_all_${name} PROPERTIES TIMEOUT 600)
endforeach()
