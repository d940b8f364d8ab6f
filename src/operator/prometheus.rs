//! The process's recorder behind `/metrics`.

cfg_select! {
    feature = "prometheus" => {
        use std::sync::OnceLock;

        use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

        /// In seconds, as all our histograms are.
        const BUCKETS: [f64; 13] = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 5.0, 15.0, 60.0, 300.0];

        /// `None` inside if the program had a recorder already.
        static HANDLE: OnceLock<Option<PrometheusHandle>> = OnceLock::new();

        pub(super) fn install() {
            HANDLE.get_or_init(|| PrometheusBuilder::new().set_buckets(&BUCKETS).ok()?.install_recorder().ok());
        }

        /// Samples pile up between scrapes, and for ever if nobody scrapes.
        pub(super) fn keep_up() {
            HANDLE.get().into_iter().flatten().for_each(PrometheusHandle::run_upkeep);
        }

        pub(super) fn render() -> Result<String, &'static str> {
            let handle = HANDLE.get().and_then(Option::as_ref);
            handle.map(PrometheusHandle::render).ok_or("this program records its metrics in a recorder of its own\n")
        }
    }
    _ => {
        pub(super) fn install() {}

        pub(super) fn keep_up() {}

        #[cfg(feature = "admin")]
        pub(super) fn render() -> Result<String, &'static str> {
            Err("this program was built without lapstrake's `prometheus` feature\n")
        }
    }
}
