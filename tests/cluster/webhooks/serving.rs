//! The webhook server under bad input, slow clients and shutdown.
