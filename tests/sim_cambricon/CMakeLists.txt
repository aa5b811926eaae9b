# Neuware's libraries, once for each CNToolkit generation. Both are linked from the same
# objects; a generation hides the functions that it lacks.
foreach(library cnrt cncl cnnl)
  add_library(sim_${library} OBJECT ${library}.cpp)
  target_link_libraries(sim_${library} PUBLIC sim_engine)
endforeach()
add_custom_target(sim_cambricon)

# As in Neuware, no library has a search path that leads to its neighbours.
function(add_neuware_library target name version root)
  add_library(${target} SHARED ${ARGN})
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} SOVERSION ${version}
    LIBRARY_OUTPUT_DIRECTORY ${root}/lib64
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH ${PROJECT_BINARY_DIR}/sim)
  target_link_options(${target} PRIVATE LINKER:--no-as-needed)
  add_dependencies(sim_cambricon ${target})
endfunction()

function(add_neuware toolkit config cnrt_version cnnl_version lacking)
  set(root ${PROJECT_BINARY_DIR}/sim/neuware${toolkit})
  set(cncl_version 1)
  file(CONFIGURE OUTPUT toolkit${toolkit}.map CONTENT "{ local: ${lacking}; };\n")
  # These two only have to be found.
  foreach(library cndev cndrv)
    file(CONFIGURE OUTPUT ${library}.cpp CONTENT "")
    add_neuware_library(sim_${library}${toolkit} ${library} 2 ${root}
                        ${CMAKE_CURRENT_BINARY_DIR}/${library}.cpp)
  endforeach()
  foreach(library cnrt cncl cnnl)
    set(target sim_${library}${toolkit})
    add_neuware_library(${target} ${library} ${${library}_version} ${root})
    target_link_libraries(${target} PRIVATE sim_${library} sim_cndrv${toolkit})
    target_link_options(${target} PRIVATE
      LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/toolkit${toolkit}.map)
    if(library STREQUAL cnrt)
      file(CONFIGURE OUTPUT toolkit${toolkit}.cpp
           CONTENT "namespace neuware { int toolkit() { return ${toolkit}; } }\n")
      target_sources(${target} PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/toolkit${toolkit}.cpp)
    else()
      target_link_libraries(${target} PRIVATE sim_cnrt${toolkit} sim_cndev${toolkit})
    endif()
  endforeach()
  file(CONFIGURE OUTPUT ${PROJECT_BINARY_DIR}/configs/${config}.yaml CONTENT [[
# The Cambricon plugin on the simulator of CNToolkit ${toolkit}.
plugin: cambricon
plugins:
  cambricon:
    options: {sdk_path: ../sim/neuware${toolkit}}
]])
endfunction()

add_neuware(3 cambricon-toolkit3-sim 6 1 "cnrtMemcpyAsync_V3;cnnlCreateMatMulDescriptor;\
cnnlDestroyMatMulDescriptor;cnnlCreateMatMulAlgo;cnnlDestroyMatMulAlgo;cnnl*NormDesc;cnnlRmsNorm*_v2")
add_neuware(4 cambricon-sim 7 2
  "cnnlMatMulDescCreate;cnnlMatMulDescDestroy;cnnlMatMulAlgoCreate;cnnlMatMulAlgoDestroy;\
cnnlRmsNormForward;cnnlRmsNormBackward")
