# `make test-sanitizers` builds the target `sanitized` and runs the tests with that label.
add_custom_target(sanitized)

# Adds a test, named after its program, to those runs. Under ThreadSanitizer its ranks must be
# threads and its ops must use one thread each, because OpenMP's runtime is not instrumented.
function(anynpu_sanitize_test name)
  add_dependencies(sanitized ${name})
  set_property(TEST ${name} APPEND PROPERTY LABELS sanitized)
  if(ANYNPU_SANITIZE)
    set_property(TEST ${name} APPEND PROPERTY ENVIRONMENT
      UBSAN_OPTIONS=print_stacktrace=1 TSAN_OPTIONS=halt_on_error=1)
  endif()
endfunction()
