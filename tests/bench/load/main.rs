//! The operators that `run.py` needs for the shapes of load that `examples/site` cannot show.
//!
//! Apart from a variant of the Site operator, they reconcile Widgets and keep ConfigMaps for them.

mod plain;
mod quiet_site;
mod widget;

use clap::Subcommand;
use cpu_time::ThreadTime;
use k8s_openapi::api::{
    apps::v1::Deployment,
    core::v1::{ConfigMap, Secret, Service},
};
use lapstrake::{LabelSelector, Namespaces, Pipeline, Settings, prelude::*};
use widget::{MANAGER, Widget};

#[derive(clap::Parser)]
struct Args {
    #[command(subcommand)]
    operator: Option<Variant>,
    #[command(flatten)]
    settings: Settings,
    /// Print how long other tasks are kept waiting. This needs a single worker thread.
    #[arg(long)]
    report_stalls: bool,
    /// `cargo bench` passes this flag.
    #[arg(long, hide = true)]
    bench: bool,
}

#[derive(Subcommand)]
enum Variant {
    /// Keeps one ConfigMap for each Widget.
    Simple,
    /// Also watches the Secret that each Widget refers to.
    Referring,
    /// Does the work of `referring`, and holds only the Secrets that it uses.
    OnDemand,
    /// Does the work of `referring` on plain kube.
    Plain,
    /// Also caches every Secret.
    OwningSecrets,
    /// Also caches every Secret, without its data.
    TrimmingSecrets,
    /// Watches five kinds in each namespace that matches a selector.
    Labelled { selector: LabelSelector },
    /// Keeps each Widget's ConfigMaps as one set of a workflow.
    Sets,
    /// Keeps the same ConfigMaps with a loop in the handler.
    Loops,
    /// Does the work of `examples/site`, and ignores the status of the dependents.
    QuietSite,
}

/// Writes a Widget's ConfigMap, after blocking the thread if the Widget asks for that.
async fn reconcile(widget: Arc<Widget>, cx: Context) -> Result<Action> {
    if let Some(seconds) = widget.spec.block_seconds {
        std::thread::sleep(Duration::from_secs(seconds));
    }
    let secret = match &widget.spec.secret {
        Some(name) => cx.get::<Secret>(name).await?,
        None => None,
    };
    cx.apply_owned(widget.config_map(secret.as_deref())).await?;
    Ok(Action::Done)
}

fn with_handler(controller: Controller<Widget>) -> Result<Pipeline> {
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new());
    Ok(controller.owns::<ConfigMap>().build(stack, reconcile)?)
}

/// Builds a controller that prints a line at the end of each run of its workflow.
fn with_workflow(controller: Controller<Widget>) -> Result<Pipeline> {
    let mut flow = WorkflowLayer::<Widget>::new();
    flow.apply("children", (), |widget, ()| widget.children());
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new())
        .layer(flow);
    let announce = |_: Arc<Widget>, _: Context| async {
        println!("reconcile");
        Result::<_>::Ok(Action::Done)
    };
    Ok(controller.build(stack, announce)?)
}

/// Builds a controller that reads each child in turn, applies each in turn, and prints a line.
fn with_loop(controller: Controller<Widget>) -> Result<Pipeline> {
    let stack = ServiceBuilder::new()
        .layer(TraceLayer::new())
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new());
    let apply_each = |widget: Arc<Widget>, cx: Context| async move {
        let children = widget.children();
        for child in &children {
            cx.get::<ConfigMap>(child.name_any()).await?;
        }
        for child in children {
            cx.apply_owned(child).await?;
        }
        println!("reconcile");
        Result::<_>::Ok(Action::Done)
    };
    Ok(controller.owns::<ConfigMap>().build(stack, apply_each)?)
}

/// Prints the worker thread's CPU time between two turns of this task, whenever that is the longest
/// so far. Unlike the time on a clock, it does not grow when other processes take the cores.
async fn print_stalls() {
    let mut longest = Duration::ZERO;
    loop {
        let before = ThreadTime::now().as_duration();
        tokio::time::sleep(Duration::from_millis(5)).await;
        let stall = ThreadTime::now().as_duration().saturating_sub(before);
        if stall > longest {
            longest = stall;
            println!("stall {}", stall.as_secs_f64());
        }
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let args = Args::parse();
    let Some(variant) = args.operator else {
        println!("Nothing was measured. To run this benchmark, use tests/bench/load/run.py.");
        return Ok(());
    };
    let _telemetry = lapstrake::telemetry::init()?;
    if args.report_stalls {
        tokio::spawn(print_stalls());
    }

    let client = lapstrake::client().await?;
    let controller = Controller::<Widget>::new(MANAGER, client.clone());
    let pipeline = match variant {
        Variant::Plain => return plain::run().await,
        Variant::Simple => with_handler(controller),
        Variant::Referring => {
            let names = |widget: &Widget| widget.spec.secret.clone();
            with_handler(controller.refers_to(Source::<Secret>::new(), names))
        }
        Variant::OnDemand => {
            let names = |widget: &Widget| widget.spec.secret.clone();
            let secrets = Source::<Secret>::new().bodies_on_demand();
            with_handler(controller.refers_to(secrets, names))
        }
        Variant::OwningSecrets => with_handler(controller.owns::<Secret>()),
        Variant::TrimmingSecrets => {
            let secrets = Source::<Secret>::new().transform(|secret| secret.data = None);
            with_handler(controller.watches(secrets))
        }
        Variant::Labelled { selector } => with_handler(
            controller
                .namespaces(Namespaces::labelled(selector))
                .owns::<Deployment>()
                .owns::<Secret>()
                .owns::<Service>(),
        ),
        Variant::Sets => with_workflow(controller),
        Variant::Loops => with_loop(controller),
        Variant::QuietSite => quiet_site::pipeline(client),
    }?;
    let operator = pipeline.into_operator().settings(args.settings);
    Ok(operator.run().await?)
}
