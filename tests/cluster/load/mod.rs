//! Fair queues, many namespaces, large lists and handlers that block.

mod blocking;
mod fairness;
mod leading;
mod lists;
mod namespaces;
