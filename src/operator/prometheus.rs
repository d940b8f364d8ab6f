//! Holds the process-wide Prometheus recorder that `/metrics` is rendered from.
//!
//! Without the `prometheus` feature the same functions exist, but nothing is recorded.

cfg_select! {
    feature = "prometheus" => {
        use std::sync::OnceLock;

        use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

        /// The bucket bounds of every histogram. All of lapstrake's histograms measure seconds.
        const BUCKETS: [f64; 13] = [
            0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0,
        ];

        /// The handle on our recorder. It holds `None` if the program had already installed a
        /// recorder of its own, because a process can have only one.
        static HANDLE: OnceLock<Option<PrometheusHandle>> = OnceLock::new();

        /// Installs the global recorder, unless the process already has one.
        pub(super) fn install() {
            HANDLE.get_or_init(|| {
                let builder = PrometheusBuilder::new().set_buckets(&BUCKETS).ok()?;
                builder.install_recorder().ok()
            });
        }

        /// Drains the recorder's histogram samples into their buckets. Otherwise the samples pile
        /// up between scrapes, and without limit if nobody scrapes.
        pub(super) fn run_upkeep() {
            if let Some(Some(handle)) = HANDLE.get() {
                handle.run_upkeep();
            }
        }

        /// Returns the metrics in Prometheus's text format, or the reason why there are none.
        pub(super) fn render() -> Result<String, &'static str> {
            match HANDLE.get() {
                Some(Some(handle)) => Ok(handle.render()),
                _ => Err("this program records its metrics in a recorder of its own\n"),
            }
        }
    }
    _ => {
        pub(super) fn install() {}

        pub(super) fn run_upkeep() {}

        #[cfg(feature = "admin")]
        pub(super) fn render() -> Result<String, &'static str> {
            Err("this program was built without lapstrake's `prometheus` feature\n")
        }
    }
}
