gesso_add_plugin(sd3 SOURCES files.cpp sd3.cpp transformer.cpp)
target_link_libraries(sd3 PRIVATE Gesso::parts)
