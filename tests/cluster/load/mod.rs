//! Fair queues, many namespaces, large lists and handlers that block.
