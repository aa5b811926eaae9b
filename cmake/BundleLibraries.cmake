# Run at the end of a wheel's install: copies the native libraries that the package needs from
# `library_dir` into its lib folder, under names that can't clash with another package's copies.

# OpenMP stays out: two runtimes in a process would fight over the cores, so we share torch's.
set(bundled "^lib(dnnl|hwy|yaml-cpp|stdc\\+\\+)\\.so")
set(package $ENV{DESTDIR}${CMAKE_INSTALL_PREFIX})

file(GLOB pending ${package}/*.so ${package}/lib/*.so ${package}/lib/plugins/*.so ${package}/bin/*)
while(pending)
  list(POP_FRONT pending binary)
  execute_process(COMMAND ${patchelf} --print-needed ${binary} OUTPUT_VARIABLE needed
                  COMMAND_ERROR_IS_FATAL ANY)
  string(REPLACE "\n" ";" needed "${needed}")
  list(FILTER needed INCLUDE REGEX ${bundled})
  foreach(name IN LISTS needed)
    string(REPLACE ".so" "-anynpu.so" own_name ${name})
    set(copy ${package}/lib/${own_name})
    if(NOT EXISTS ${copy})
      file(COPY_FILE ${library_dir}/${name} ${copy})
      execute_process(COMMAND ${patchelf} --set-soname ${own_name} ${copy} COMMAND_ERROR_IS_FATAL ANY)
      list(APPEND pending ${copy})
    endif()
    execute_process(COMMAND ${patchelf} --replace-needed ${name} ${own_name} ${binary}
                    COMMAND_ERROR_IS_FATAL ANY)
  endforeach()

  cmake_path(GET binary PARENT_PATH folder)
  file(RELATIVE_PATH lib ${folder} ${package}/lib)
  set(lib "$ORIGIN/${lib}")
  # Our own folder, a pip torch's, and a conda environment's.
  execute_process(
    COMMAND ${patchelf} --set-rpath "${lib}:${lib}/../../torch/lib:${lib}/../../../.." ${binary}
    COMMAND_ERROR_IS_FATAL ANY)
endwhile()
