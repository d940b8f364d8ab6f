//! Tests against a real kube-apiserver. They share one control plane, and each has a namespace of its own.

mod support;

mod caches;
mod examples;
mod finalizers;
mod founding_cases;
mod matchers;
mod own_events;
mod ownership;
mod read_after_write;
mod retries;
mod scheduling;
mod stacks;
mod startup;
mod status;
mod testkit;
mod writes;
