gesso_add_plugin(flux SOURCES flux1.cpp layout.cpp plugin.cpp transformer.cpp)
target_link_libraries(flux PRIVATE Gesso::parts)
