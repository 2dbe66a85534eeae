add_subdirectory(compile)
add_subdirectory(flux)
add_subdirectory(optimizers)
add_subdirectory(schedulers)
