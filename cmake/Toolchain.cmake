# Chooses compilers and libraries, before project().

set(ANYNPU_TOOLCHAIN system CACHE STRING
    "Compilers and libraries: system, fetch (from conda-forge) or a conda environment's path")

if(NOT ANYNPU_TOOLCHAIN STREQUAL "system")
  set(toolchain ${ANYNPU_TOOLCHAIN})
  if(toolchain STREQUAL "fetch")
    set(toolchain ${CMAKE_BINARY_DIR}/toolchain)
    execute_process(
      COMMAND ${Python_EXECUTABLE} ${CMAKE_SOURCE_DIR}/scripts/create_env_with_rattler.py
              ${CMAKE_CURRENT_LIST_DIR}/toolchain.yml ${toolchain}
      COMMAND_ERROR_IS_FATAL ANY)
  endif()
  set(CMAKE_C_COMPILER ${toolchain}/bin/gcc)
  set(CMAKE_CXX_COMPILER ${toolchain}/bin/g++)
  list(PREPEND CMAKE_PREFIX_PATH ${toolchain})
endif()
