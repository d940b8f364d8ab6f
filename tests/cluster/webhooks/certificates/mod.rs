//! The certificates of webhooks.
