//! The operator of the chaos test, which runs as a process of its own. All that it writes names the primary's uid.

use std::{io::Write, path::PathBuf};

use lapstrake::{
    layers::{
        retry::Backoff,
        workflow::{External, Found},
    },
    testkit::Traffic,
};

use super::copier::CLONES;
use crate::support::*;

/// While a file of this name is in the test's folder, requests fail at random.
pub(super) const STORM: &str = "storm";

/// The file that gets a line for each change to a resource, with the namespace and uid of the primary
/// that made the change, and the resource's id.
pub(super) const USES: &str = "uses";

tokio::task_local! {
    /// The primary that is being reconciled.
    static PRIMARY: Arc<Foo>;
}

/// Resources that are files, each named by its key and a random number.
struct Files(PathBuf);

impl Files {
    fn log_use(&self, id: &str) -> Result<()> {
        let primary = PRIMARY.get();
        let line = format!(
            "{} {} {id}\n",
            primary.namespace().unwrap(),
            primary.uid().unwrap()
        );
        let mut log = std::fs::File::options()
            .create(true)
            .append(true)
            .open(self.0.join(USES))?;
        Ok(log.write_all(line.as_bytes())?)
    }
}

impl External for Files {
    type Spec = String;
    type Live = String;

    async fn fetch(&self, key: &str, _: Option<&str>) -> Result<Option<Found<String>>> {
        Ok(resources(&self.0)
            .into_iter()
            .find(|resource| resource[1] == key)
            .map(|[id, _, value]| Found::new(id, value)))
    }

    async fn create(&self, key: &str, value: &String) -> Result<String> {
        let id = format!("{key}+{:x}", fastrand::u64(..));
        self.update(&id, value).await.map(|()| id)
    }

    async fn update(&self, id: &str, value: &String) -> Result<()> {
        self.log_use(id)?;
        Ok(std::fs::write(self.0.join(id), value)?)
    }

    async fn delete(&self, id: &str) -> Result<()> {
        self.log_use(id)?;
        Ok(std::fs::remove_file(self.0.join(id))?)
    }
}

/// The id, key and value of each.
pub(super) fn resources(folder: &std::path::Path) -> Vec<[String; 3]> {
    let read = |id: String| {
        Some([
            id.clone(),
            id.split_once('+')?.0.into(),
            std::fs::read_to_string(folder.join(&id)).ok()?,
        ])
    };
    std::fs::read_dir(folder)
        .unwrap()
        .filter_map(|entry| read(entry.ok()?.file_name().into_string().ok()?))
        .collect()
}

fn child(object: &Foo, suffix: &str, value: &str) -> ConfigMap {
    let mut child = config_map(&format!("{}-{suffix}", object.name_any()), value);
    child
        .data
        .get_or_insert_default()
        .insert("for".into(), object.uid().unwrap());
    child
}

fn workflow(folder: PathBuf) -> WorkflowLayer<Foo> {
    let mut flow = WorkflowLayer::<Foo>::new();
    let root = flow
        .apply("root", (), |object, ()| {
            child(object, "root", &object.spec.value)
        })
        .delete_in_order()
        .node();
    let file = flow
        .external("file", root, Files(folder), |_, root| {
            Ok(value_of(&root).into())
        })
        .node();
    let link = flow
        .apply("link", file, |object, file| child(object, "link", &file.id))
        .node();
    flow.apply("items", link, |object, _| {
        (0..object.spec.count.unwrap_or(0))
            .map(|index| child(object, &index.to_string(), &object.spec.value))
            .collect::<Vec<_>>()
    });
    flow
}

/// `role` is its name, its server's URL, the kubeconfig, the namespace and the test's folder, a line for each.
pub(super) async fn run(role: &str) {
    let [name, url, kubeconfig, namespace, folder] =
        role.lines().collect::<Vec<_>>().try_into().unwrap();
    let _telemetry = lapstrake::telemetry::init().unwrap();
    let mut config = lapstrake::read_kubeconfig(kubeconfig).await.unwrap();
    (
        config.cluster_url,
        config.proxy_url,
        config.default_namespace,
    ) = (url.parse().unwrap(), None, namespace.into());
    (
        config.auth_info.impersonate,
        config.auth_info.impersonate_groups,
    ) = (Some(name.into()), Some(vec!["system:masters".into()]));
    let traffic = Traffic::default();

    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(filtered().into_inner())
        // Capped, so that the test need not wait five minutes to see it at rest.
        .layer(RetryLayer::new().policy(Backoff::new(500 * MS, 5000 * MS)))
        .layer(StatusLayer::new())
        .layer(FinalizerLayer::new(FINALIZER))
        .layer(from_fn(|req: Request<Foo>, next: Next<Foo>| {
            PRIMARY.scope(req.object().clone(), async move { next.run(req).await })
        }))
        .layer(workflow(folder.into()));
    let controller = Controller::<Foo>::new(
        "operator",
        traffic.wrap(lapstrake::client_for(config).unwrap()),
    )
    .namespaces([namespace, CLONES]);
    let pipeline = controller.build(stack, async |object: Arc<Foo>, cx: Context| {
        cx.set_status(json!({"value": format!("{} {}", object.uid().unwrap(), object.spec.value)}))
            .map(|()| Action::Done)
    });
    let settings = flags(
        "--tolerant --leader-elect --lease-duration 5s --renew-deadline 3s --retry-period 500ms --drain-limit 2s",
    );
    let operator = pipeline.unwrap().into_operator().settings(settings);

    let storm = leak(PathBuf::from(folder).join(STORM));
    // A refusal at start-up would rightly end the run.
    let strikes = move |request: &lapstrake::testkit::Exchange| {
        request.resource != "selfsubjectaccessreviews" && fastrand::u8(..100) == 0 && storm.exists()
    };
    let _rules = (
        [401, 403, 429, 500, 503].map(|code| traffic.fail(code, strikes)),
        [(); 3].map(|()| traffic.lose_responses(strikes)),
    );
    let expire = async {
        loop {
            tokio::time::sleep(fastrand::u32(..6000) * MS).await;
            if storm.exists() {
                let resource = ["foos", "configmaps"][fastrand::usize(..2)];
                let _lost = traffic.hold_events(move |watch| watch.resource == resource);
                tokio::time::sleep(300 * MS).await;
                _ = tokio::time::timeout(
                    100 * MS,
                    traffic.expire_watches(|watch| watch.resource == resource),
                )
                .await;
            }
        }
    };
    // The test holds the other end, so this process cannot outlive it.
    std::thread::spawn(|| {
        _ = std::io::stdin().read_line(&mut String::new());
        std::process::exit(1)
    });
    tokio::select! {
        result = operator.run() => result.unwrap(),
        never = expire => never,
    }
}
