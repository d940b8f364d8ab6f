//! `examples/postgres` against a real PostgreSQL.

use std::{os::unix::fs::MetadataExt, process::Stdio};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    process::{Child, Command},
};
use tokio_postgres::{Client, NoTls};

use crate::{examples::example, support::*};

#[path = "../../examples/postgres/database.rs"]
mod database;
#[path = "../../examples/postgres/operator.rs"]
pub(crate) mod operator;
#[path = "../../examples/postgres/server.rs"]
mod server;

use database::Database;

pub(crate) struct Postgres {
    pub(crate) port: u16,
    pub(crate) admin: Client,
    _process: Child,
    _folder: tempfile::TempDir,
}

impl Postgres {
    pub(crate) async fn start() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let is_root = std::fs::metadata(&folder).unwrap().uid() == 0;
        let command = |program: &str| {
            let mut command = Command::new(program);
            // It refuses to run as root.
            if is_root {
                std::os::unix::fs::chown(&folder, Some(65534), None).unwrap();
                command.uid(65534);
            }
            command
                .arg("-D")
                .arg(folder.path())
                .current_dir("/")
                .stdout(Stdio::null())
                .kill_on_drop(true);
            command
        };
        let made = command("initdb")
            .args([
                "-U",
                "admin",
                "-A",
                "trust",
                "-E",
                "UTF8",
                "--no-locale",
                "--no-sync",
            ])
            .status()
            .await;
        assert!(
            made.expect("put PostgreSQL's initdb and postgres on PATH")
                .success()
        );
        std::fs::write(
            folder.path().join("pg_hba.conf"),
            "host all admin 127.0.0.1/32 trust\nhost all all 127.0.0.1/32 scram-sha-256\n",
        )
        .unwrap();
        let port = TcpListener::bind("127.0.0.1:0")
            .await
            .unwrap()
            .local_addr()
            .unwrap()
            .port();
        let flags = ["-h", "127.0.0.1", "-k", "", "-F", "-p", &port.to_string()];
        let process = command("postgres")
            .args(flags)
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let admin = eventually("PostgreSQL to start", || {
            log_in(port, "admin", "", "postgres")
        })
        .await
        .unwrap();
        Self {
            port,
            admin,
            _process: process,
            _folder: folder,
        }
    }

    /// The roles and the databases that it did not start with.
    async fn contents(&self) -> Vec<String> {
        let query = "SELECT 'role ' || rolname FROM pg_roles WHERE oid >= 16384
            UNION SELECT 'database ' || datname FROM pg_database WHERE oid >= 16384 ORDER BY 1";
        self.admin
            .query(query, &[])
            .await
            .unwrap()
            .iter()
            .map(|row| row.get(0))
            .collect()
    }

    /// Waits until the credentials in the Secret `name` work.
    async fn until_usable(&self, world: &World, name: &str) {
        let attempt = || async {
            let data = world.get::<Secret>(name).await.data.unwrap();
            let field = |name: &str| String::from_utf8(data[name].0.clone()).unwrap();
            let client = log_in(
                self.port,
                &field("username"),
                &field("password"),
                &field("database"),
            )
            .await?;
            client
                .batch_execute("CREATE TABLE IF NOT EXISTS notes ()")
                .await
        };
        eventually("the credentials to work", attempt)
            .await
            .unwrap();
    }
}

async fn log_in(
    port: u16,
    user: &str,
    password: &str,
    database: &str,
) -> Result<Client, tokio_postgres::Error> {
    let mut config = tokio_postgres::Config::new();
    let (client, connection) = config
        .host("127.0.0.1")
        .port(port)
        .user(user)
        .password(password)
        .dbname(database)
        .connect(NoTls)
        .await?;
    tokio::spawn(connection);
    Ok(client)
}

pub(crate) fn url(port: u16) -> String {
    format!("postgres://admin@127.0.0.1:{port}/postgres")
}

async fn declare(world: &World, name: &str, database: &str) {
    world.apply(&json!({"apiVersion": "example.com/v1", "kind": "Database", "metadata": {"name": name}, "spec": {"name": database}})).await.unwrap();
}

async fn until_says(world: &World, name: &str, text: &str) {
    world
        .wait_for(name, |database: &Database| {
            json!(database)["status"]["conditions"]
                .to_string()
                .contains(text)
        })
        .await
        .unwrap();
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_databases_are_made_repaired_renamed_and_dropped_and_their_names_stay_text() {
    let (world, postgres, plane) = (
        World::new().await,
        Postgres::start().await,
        ControlPlane::shared().await.unwrap(),
    );
    let crd = example("postgres")
        .arg("crds")
        .output()
        .await
        .unwrap()
        .stdout;
    world
        .apply_yaml(&String::from_utf8(crd).unwrap())
        .await
        .unwrap();
    let mut operator = example("postgres");
    operator
        .env("KUBECONFIG", plane.kubeconfig())
        .env("POSTGRES_URL", url(postgres.port))
        .stderr(Stdio::null());
    let _operator = operator
        .args(["--poll", "1", "run", "--namespace", world.namespace()])
        .spawn()
        .unwrap();

    let odd = r#"Bobby"; DROP ROLE theirs; --'\é"#;
    postgres
        .admin
        .batch_execute("CREATE ROLE theirs")
        .await
        .unwrap();
    for (name, database) in [("odd", odd), ("taken", "theirs"), ("long", &"x".repeat(64))] {
        declare(world, name, database).await;
    }
    postgres.until_usable(world, "odd").await;
    until_says(world, "taken", "already exists").await;
    until_says(world, "long", "1 to 63 bytes").await;
    assert_eq!(
        postgres.contents().await,
        [
            format!("database {odd}"),
            format!("role {odd}"),
            "role theirs".into()
        ]
    );

    declare(world, "odd", "plain").await;
    for drift in [
        "",
        "ALTER ROLE plain PASSWORD 'other'",
        "ALTER ROLE plain NOLOGIN",
        "ALTER DATABASE plain OWNER TO admin",
        "DROP DATABASE plain WITH (FORCE)",
    ] {
        postgres.admin.batch_execute(drift).await.unwrap();
        let is_renamed = || async {
            Some(postgres.contents().await)
                .filter(|all| all[0] != "database plain")
                .map_or(Ok(()), Err)
        };
        eventually("the database", is_renamed).await.unwrap();
        postgres.until_usable(world, "odd").await;
    }
    world.delete::<Secret>("odd").await;
    postgres.until_usable(world, "odd").await;

    // A database that someone else has made for the role is not ours to drop.
    postgres
        .admin
        .batch_execute("CREATE DATABASE reports OWNER plain")
        .await
        .unwrap();
    world.delete::<Database>("odd").await;
    until_says(world, "odd", "some objects depend on it").await;
    postgres
        .admin
        .batch_execute("ALTER DATABASE reports OWNER TO admin")
        .await
        .unwrap();
    world.wait_gone::<Database>("odd").await.unwrap();
    for name in ["taken", "long"] {
        world.delete::<Database>(name).await;
        world.wait_gone::<Database>(name).await.unwrap();
    }
    assert_eq!(
        postgres.contents().await,
        ["database reports", "role theirs"]
    );
}

/// Reads one message of PostgreSQL's protocol. Its length follows a tag, of 1 byte in all but the client's first.
async fn message(from: &mut (impl AsyncRead + Unpin), tag: usize) -> std::io::Result<Vec<u8>> {
    let mut message = vec![0; tag + 4];
    from.read_exact(&mut message).await?;
    let length = u32::from_be_bytes(message[tag..].try_into().unwrap());
    message.resize(tag + length as usize, 0);
    from.read_exact(&mut message[tag + 4..]).await?;
    Ok(message)
}

/// Counts the steps of an operator: each of its writes to either server is two, as it is sent and as it is answered.
#[derive(Default)]
struct Steps {
    /// The step at which the operator is to be stopped, counted down. 0 is none.
    left: AtomicUsize,
    reached: AtomicBool,
}

impl Steps {
    fn is_last(&self) -> bool {
        let is_last = self
            .left
            .fetch_update(SeqCst, SeqCst, |left| left.checked_sub(1))
            == Ok(1);
        self.reached.fetch_or(is_last, SeqCst) || is_last
    }

    /// Passes connections on to `port`, and drops one at the last step.
    async fn relay(&'static self, port: u16) -> u16 {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let own = listener.local_addr().unwrap().port();
        let pump = async move |mut client: TcpStream| -> std::io::Result<()> {
            let mut server = TcpStream::connect(("127.0.0.1", port)).await?;
            client.set_nodelay(true)?;
            server.set_nodelay(true)?;
            server.write_all(&message(&mut client, 0).await?).await?;
            let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
                (client.split(), server.split());
            let is_writing = AtomicBool::new(false);
            let ask = async {
                loop {
                    let asked = message(&mut from_client, 1).await?;
                    // The example sends its writes, and only those, as simple queries.
                    if asked[0] == b'Q' {
                        if self.is_last() {
                            return Ok(());
                        }
                        is_writing.store(true, SeqCst);
                    }
                    to_server.write_all(&asked).await?;
                }
            };
            let answer = async {
                loop {
                    let answered = message(&mut from_server, 1).await?;
                    let is_outcome = matches!(answered[0], b'C' | b'E');
                    if is_outcome && is_writing.swap(false, SeqCst) && self.is_last() {
                        return Ok(());
                    }
                    to_client.write_all(&answered).await?;
                }
            };
            tokio::select! {
                ended = ask => ended,
                ended = answer => ended,
            }
        };
        tokio::spawn(async move {
            loop {
                let client = listener.accept().await.unwrap().0;
                tokio::spawn(async move { pump(client).await });
            }
        });
        own
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL"]
async fn postgres_ends_with_one_database_and_then_none_wherever_the_operator_is_interrupted() {
    let (world, postgres, steps) = (
        World::new().await,
        Postgres::start().await,
        leak(Steps::default()),
    );
    world
        .install_crd(&<Database as kube::CustomResourceExt>::crd())
        .await
        .unwrap();
    let port = steps.relay(postgres.port).await;
    let start = || {
        let flow = database::workflow(server::Server::new(&url(port)).unwrap(), HOUR);
        let stack = filtered()
            .layer(RetryLayer::new())
            .layer(StatusLayer::new())
            .layer(FinalizerLayer::new(FINALIZER));
        world.start(
            world.controller_of::<Database>(),
            stack.layer(flow),
            no_handler,
        )
    };
    // Runs the operator until it is `done`, with a crash at that step. Says whether it got so far.
    let interrupt = async |step: usize, done: &dyn Fn(Option<Database>) -> bool| {
        let until_done = async |is_counting: bool| {
            let check = || async {
                let is_done = done(world.find("a").await);
                // The last write can be seen before its answer, which is a step too, has reached the operator.
                let is_answered = || (step - steps.left.load(SeqCst)).is_multiple_of(2);
                let is_over = if is_counting {
                    steps.reached.load(SeqCst) || is_done && is_answered()
                } else {
                    is_done
                };
                is_over.then_some(()).ok_or(step)
            };
            eventually("the operator to finish", check).await.unwrap();
        };
        steps.left.store(step, SeqCst);
        // Events are sent in the background, so they have no fixed place among the steps.
        // Once the step is reached nothing more gets out, as if the process had died there.
        let unsent = world.traffic().fail(503, |request| {
            request.is_write() && request.resource != "events" && steps.is_last()
        });
        let unanswered = world.traffic().lose_responses(|request| {
            request.is_write() && request.resource != "events" && steps.is_last()
        });
        start();
        until_done(true).await;
        world.stop_all();
        steps.left.store(0, SeqCst);
        let reached = steps.reached.swap(false, SeqCst);
        drop((unsent, unanswered));
        start();
        until_done(false).await;
        world.stop_all();
        reached
    };

    let mut counts = [0, 0];
    for step in 1.. {
        declare(world, "a", "shop").await;
        let creating = interrupt(step, &|found| {
            json!(found)["status"]["conditions"][0]["status"] == "True"
        })
        .await;
        assert_eq!(
            postgres.contents().await,
            ["database shop", "role shop"],
            "step {step}"
        );
        postgres.until_usable(world, "a").await;
        world.delete::<Database>("a").await;
        let deleting = interrupt(step, &|found| found.is_none()).await;
        assert_eq!(postgres.contents().await, [""; 0], "step {step}");
        // What the garbage collector would do.
        world.delete::<Secret>("a").await;
        for record in world.names::<ConfigMap>().await {
            assert_eq!(world.get::<ConfigMap>(&record).await.finalizers(), [""; 0]);
            world.delete::<ConfigMap>(&record).await;
        }
        counts = [
            counts[0] + usize::from(creating),
            counts[1] + usize::from(deleting),
        ];
        if !creating && !deleting {
            break;
        }
    }
    assert_eq!(counts, [20, 10], "the steps of creation and of deletion");
}
