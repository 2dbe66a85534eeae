#pragma once

/// Marks what libgesso_core exports. Everything else is built with hidden visibility.
#define GESSO_API __attribute__((visibility("default")))
