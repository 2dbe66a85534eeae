gesso_add_plugin(schedulers NO_TORCH SOURCES schedulers.cpp)
