//! Manages a PostgreSQL role and its database as one external resource of a workflow.
//!
//! The workflow gives each resource a unique key. The role is created in one transaction with a
//! comment that holds this key, and is later found by the comment and never by its name. A role of
//! the same name that someone else created is therefore never taken over or dropped.
//!
//! `CREATE DATABASE` cannot run in a transaction, so `create` makes only the role. A role without
//! its database differs from its spec, so the workflow then calls `update`, which makes the
//! database.

use lapstrake::{
    Result,
    layers::{
        retry::permanent,
        workflow::{External, Found},
    },
};
use postgres_protocol::{
    escape::{escape_identifier, escape_literal},
    password::scram_sha_256,
};
use sha2::{Digest, Sha256};
use tokio_postgres::{Client, Config, NoTls, config::Host};

/// Finds one of this operator's roles, with its database, by its key (`$1`) or by its oid (`$2`).
///
/// The operator's roles have the comment `lapstrake KEY SEAL`, and their databases have the comment
/// `lapstrake KEY`. A database that has only just been created has no comment yet, so it is
/// recognised by having the role's name and the role as its owner.
const FIND_TENANT: &str = "
    SELECT * FROM (
        SELECT
            r.oid::text AS id,
            rolname::text,
            rolpassword,
            rolcanlogin,
            rolconnlimit,
            datname::text,
            split_part(description, ' ', 2) AS key,
            split_part(description, ' ', 3) AS seal,
            mark IS NOT NULL
                AND datdba = r.oid
                AND NOT has_database_privilege('public', d.oid, 'CONNECT') AS is_sound
        FROM pg_authid r
        JOIN pg_shdescription
            ON objoid = r.oid
            AND classoid = 'pg_authid'::regclass
            AND description LIKE 'lapstrake %'
        LEFT JOIN (SELECT *, shobj_description(oid, 'pg_database') AS mark FROM pg_database) d
            ON mark = 'lapstrake ' || split_part(description, ' ', 2)
            OR (mark IS NULL AND datname = rolname AND datdba = r.oid)
    ) tenants
    WHERE key = $1 OR id = $2
    ORDER BY is_sound DESC
    LIMIT 1";

/// A PostgreSQL server on which the operator manages roles and databases.
pub(crate) struct Server {
    config: Config,
}

/// The host and port at which applications reach a PostgreSQL server.
#[derive(Clone)]
pub(crate) struct Address {
    pub(crate) host: String,
    pub(crate) port: u16,
}

/// The desired state of a role and its database.
pub(crate) struct Tenant {
    /// The name of both the role and the database.
    name: String,
    password: String,
    /// The most connections that the role may have at once, where -1 means no limit.
    connection_limit: i32,
}

/// The actual state of a role and its database, as read from PostgreSQL.
pub(crate) struct Live {
    /// The key by which the workflow identifies this role and its database. The operator stores it
    /// in the role's SQL `COMMENT`.
    key: String,
    /// The name of the role.
    role: String,
    /// The name of the role's database, or `None` if that database does not exist.
    database: Option<String>,
    /// The salted hash that PostgreSQL stores in place of the role's password.
    verifier: String,
    /// A hash of the password and its verifier, which the operator stored in the role's comment
    /// when it last set the password.
    seal: String,
    can_log_in: bool,
    connection_limit: i32,
    /// Whether the database has this operator's comment, is owned by the role, and does not let
    /// `PUBLIC` connect.
    is_sound: bool,
}

impl Tenant {
    /// Fails with a permanent error if PostgreSQL could not store `name` exactly.
    pub(crate) fn new(name: &str, password: String, connection_limit: Option<u16>) -> Result<Self> {
        // PostgreSQL truncates a name to 63 bytes, and the result could be another tenant's name.
        if name.is_empty() || name.len() > 63 || name.contains('\0') {
            return Err(permanent("spec.name must have 1 to 63 bytes, and no NUL").into());
        }
        Ok(Self {
            name: name.into(),
            password,
            connection_limit: connection_limit.map_or(-1, i32::from),
        })
    }

    /// Returns the SQL that lets the role log in, and sets its connection limit, password and
    /// comment.
    ///
    /// The SQL holds only a hash of the password, so the password cannot reach the server's log.
    fn configure_role_sql(&self, key: &str) -> String {
        let verifier = scram_sha_256(self.password.as_bytes());
        let comment = format!("lapstrake {key} {}", seal(&self.password, &verifier));

        let role = escape_identifier(&self.name);
        let limit = self.connection_limit;
        let verifier = escape_literal(&verifier);
        let comment = escape_literal(&comment);
        format!(
            "ALTER ROLE {role} LOGIN CONNECTION LIMIT {limit} PASSWORD {verifier}; \
             COMMENT ON ROLE {role} IS {comment}"
        )
    }
}

/// Hashes a password together with the verifier (the salted hash) that the operator made from it.
///
/// The result is stored in the role's comment, and stops matching if either the desired password or
/// the stored verifier changes. Any role can read the comment, but cannot test guessed passwords
/// against it, because only a superuser can read the verifier.
fn seal(password: &str, verifier: &str) -> String {
    let hash = Sha256::new()
        .chain_update(verifier)
        .chain_update(password)
        .finalize();
    hex::encode(hash)
}

/// The workflow calls `update` whenever the actual state is not equal to the desired state.
impl PartialEq<Tenant> for Live {
    fn eq(&self, tenant: &Tenant) -> bool {
        self.role == tenant.name
            && self.database.as_ref() == Some(&tenant.name)
            && self.seal == seal(&tenant.password, &self.verifier)
            && self.connection_limit == tenant.connection_limit
            && self.can_log_in
            && self.is_sound
    }
}

impl Server {
    /// Parses the connection URL of a server, without connecting to it.
    pub(crate) fn new(url: &str) -> Result<Self> {
        let config = url.parse()?;
        Ok(Self { config })
    }

    /// Returns the first host and port in the connection URL, or else PostgreSQL's defaults.
    pub(crate) fn address(&self) -> Address {
        let host = match self.config.get_hosts().first() {
            Some(Host::Tcp(host)) => host.clone(),
            _ => "localhost".into(),
        };
        let port = self.config.get_ports().first().copied().unwrap_or(5432);
        Address { host, port }
    }

    async fn connect(&self) -> Result<Client> {
        let (client, connection) = self.config.connect(NoTls).await?;
        // The connection's task ends when the client is dropped. Its result can be ignored, because
        // the client's queries fail if the connection does.
        tokio::spawn(connection);
        Ok(client)
    }
}

/// Finds the role that was created with `key`, or the role whose oid is `id`.
async fn find(client: &Client, key: Option<&str>, id: Option<&str>) -> Result<Option<Found<Live>>> {
    let Some(row) = client.query_opt(FIND_TENANT, &[&key, &id]).await? else {
        return Ok(None);
    };
    let id: String = row.try_get("id")?;
    let verifier: Option<String> = row.try_get("rolpassword")?;
    let live = Live {
        key: row.try_get("key")?,
        role: row.try_get("rolname")?,
        database: row.try_get("datname")?,
        verifier: verifier.unwrap_or_default(),
        seal: row.try_get("seal")?,
        can_log_in: row.try_get("rolcanlogin")?,
        connection_limit: row.try_get("rolconnlimit")?,
        is_sound: row.try_get("is_sound")?,
    };
    Ok(Some(Found::new(id, live)))
}

impl External for Server {
    type Spec = Tenant;
    type Live = Live;

    async fn fetch(&self, key: &str, _id: Option<&str>) -> Result<Option<Found<Live>>> {
        let client = self.connect().await?;
        find(&client, Some(key), None).await
    }

    async fn create(&self, key: &str, tenant: &Tenant) -> Result<String> {
        let client = self.connect().await?;
        // Statements that are sent together run in one transaction, so the role never exists
        // without the comment that holds its key.
        let role = escape_identifier(&tenant.name);
        let sql = format!("CREATE ROLE {role}; {}", tenant.configure_role_sql(key));
        client.batch_execute(&sql).await?;

        let found = find(&client, Some(key), None).await?;
        Ok(found.ok_or("the role has gone again")?.id)
    }

    async fn update(&self, id: &str, tenant: &Tenant) -> Result<()> {
        let client = self.connect().await?;
        let found = find(&client, None, Some(id)).await?;
        let live = found.ok_or("the role has gone")?.live;
        let name = escape_identifier(&tenant.name);

        let mut statements = Vec::new();
        if live.role != tenant.name {
            let old_name = escape_identifier(&live.role);
            statements.push(format!("ALTER ROLE {old_name} RENAME TO {name}"));
        }
        statements.push(tenant.configure_role_sql(&live.key));
        match &live.database {
            None => statements.push(format!("CREATE DATABASE {name} OWNER {name}")),
            Some(database) if *database != tenant.name => {
                let old_name = escape_identifier(database);
                statements.push(format!("ALTER DATABASE {old_name} RENAME TO {name}"));
            }
            Some(_) => {}
        }
        let comment = escape_literal(&format!("lapstrake {}", live.key));
        statements.push(format!(
            "COMMENT ON DATABASE {name} IS {comment}; \
             ALTER DATABASE {name} OWNER TO {name}; \
             REVOKE ALL ON DATABASE {name} FROM PUBLIC"
        ));

        // The statements are sent one by one, because `CREATE DATABASE` cannot be in a transaction.
        for statement in statements {
            client.batch_execute(&statement).await?;
        }
        Ok(())
    }

    async fn delete(&self, id: &str) -> Result<()> {
        let client = self.connect().await?;
        let Some(Found { live, .. }) = find(&client, None, Some(id)).await? else {
            return Ok(());
        };
        if let Some(database) = &live.database {
            let database = escape_identifier(database);
            let sql = format!("DROP DATABASE {database} WITH (FORCE)");
            client.batch_execute(&sql).await?;
        }
        let role = escape_identifier(&live.role);
        client.batch_execute(&format!("DROP ROLE {role}")).await?;
        Ok(())
    }
}
