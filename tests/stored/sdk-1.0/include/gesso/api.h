#pragma once

/// The rules of SDK 1.x, which hold wherever a header says nothing else.
///
/// Ownership. A reference or a `std::function` that is passed in is valid until the call returns. What is returned by
/// value is the caller's. A handle shares what it refers to: copies are cheap, and each keeps it alive.
///
/// Threads. The host calls a plugin from its main thread, one call at a time. Only backward passes, and the blocks'
/// bodies and kernels that they run, may be on a thread of autograd's, while the main one waits.
///
/// Errors. Throw an `Error` for what the user can mend. The host catches any `std::exception`.
///
/// Stability. No struct gains, loses or reorders a member, and no interface that plugins implement gains a virtual
/// function. Handles, and the interfaces that the host implements, may gain functions at their ends.

/// Marks what libgesso_core exports. Everything else is built with hidden visibility.
#define GESSO_API __attribute__((visibility("default")))
