gesso_add_plugin(objectives SOURCES consistency.cpp denoising.cpp plugin.cpp preference.cpp slider.cpp)
