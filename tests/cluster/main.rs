//! Tests against a real kube-apiserver. They share one control plane, and each has a namespace of its own.

mod support;

mod all_events;
mod caches;
mod deploying;
mod election;
mod examples;
mod faults;
mod filters;
mod finalizers;
mod formats;
mod founding_cases;
mod mappings;
mod matchers;
mod migrating;
mod namespaces;
mod observing;
mod operator;
mod own_events;
mod ownership;
mod polling;
mod postgres;
mod read_after_write;
mod retries;
mod rights;
mod scheduling;
mod selectors;
mod sources;
mod stacks;
mod startup;
mod status;
mod strict;
mod testkit;
mod trials;
mod workflow;
mod writes;
