//! A real S3 server on loopback, and a proxy in front of it that counts requests and injects faults.
//!
//! The server is the MinIO program that the variable `SMOLDER_MINIO` names. It has one bucket, `bucket`.
#![deny(missing_docs)]

mod proxy;

use std::io::{self, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use tempfile::TempDir;

use self::proxy::Plan;
pub use self::proxy::{Fault, Traffic};

/// The server's access key, which is also its secret key.
pub const SECRET: &str = "only-for-tests";
const START_TIMEOUT: Duration = Duration::from_secs(120);

/// A server that is ready. Dropping it ends the server, and removes its objects.
pub struct Server {
    process: Child,
    dir: TempDir,
    proxy: SocketAddr,
    plan: Arc<Mutex<Plan>>,
}

impl Server {
    /// Starts the server and its proxy.
    pub fn start() -> Self {
        let dir = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(dir.path().join("data/bucket")).unwrap();
        let bind = || TcpListener::bind("127.0.0.1:0").unwrap();
        let listener = bind();
        let address = bind().local_addr().unwrap();
        let mut minio = Command::new(std::env::var("SMOLDER_MINIO").expect("use hack/test or hack/bench"));
        minio.args(["server", "--quiet", "--address", &address.to_string(), "data"]).current_dir(&dir);
        minio.envs([("MINIO_ROOT_USER", SECRET), ("MINIO_ROOT_PASSWORD", SECRET)]).env("HOME", dir.path());
        minio.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off"), ("MINIO_DRIVE_SYNC", "off")]);
        let mut process = minio.stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let started = Instant::now();
        while !is_ready(address).unwrap_or(false) {
            if started.elapsed() > START_TIMEOUT {
                process.kill().unwrap();
            }
            assert_eq!(process.try_wait().unwrap(), None, "MinIO has not started");
            std::thread::sleep(Duration::from_millis(50));
        }

        let server = Self { process, dir, proxy: listener.local_addr().unwrap(), plan: Arc::default() };
        let plan = server.plan.clone();
        std::thread::spawn(move || proxy::serve(&listener, address, &plan));
        server
    }

    /// Returns the proxy's address.
    pub fn address(&self) -> SocketAddr {
        self.proxy
    }

    /// Counts the entries directly under `prefix`. The server has a directory for each object, and for each prefix that is in use.
    pub fn count(&self, prefix: &str) -> usize {
        self.dir.path().join("data/bucket").join(prefix).read_dir().map_or(0, Iterator::count)
    }

    /// Returns a path for a file that is removed with the server.
    pub fn temporary_path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Counts from zero again, and sets the next fault with the number of the request at which it begins. Returns the counts so far.
    pub fn plan(&self, fault: Option<(Fault, usize)>) -> Traffic {
        std::mem::replace(&mut *self.plan.lock().unwrap(), Plan { traffic: Traffic::default(), fault })
            .traffic
    }

    /// Returns the counts since the last [`Self::plan`].
    pub fn traffic(&self) -> Traffic {
        self.plan.lock().unwrap().traffic
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

fn is_ready(address: SocketAddr) -> io::Result<bool> {
    let mut server = TcpStream::connect(address)?;
    server.write_all(b"GET /minio/health/cluster HTTP/1.0\r\nHost: localhost\r\n\r\n")?;
    Ok(io::read_to_string(server)?.contains(" 200 "))
}
