//! What `lapstrake::client()` does when connections, credentials and servers fail.
