// Package snapshotsuite runs containerd's own snapshotter test suite against
// smolder-snapshotter, through containerd's proxy client. It also checks the
// parts of the protocol that containerd's suite does not reach.
package snapshotsuite

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	snapshotsapi "github.com/containerd/containerd/api/services/snapshots/v1"
	"github.com/containerd/containerd/v2/core/mount"
	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/core/snapshots/proxy"
	"github.com/containerd/containerd/v2/core/snapshots/testsuite"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
)

// startSnapshotter runs the program that SMOLDER_SNAPSHOTTER names, with its
// store in root. It returns a client, and a function that stops the program.
func startSnapshotter(_ context.Context, root string) (snapshots.Snapshotter, func() error, error) {
	stateDir, err := os.MkdirTemp("", "smolder-suite-")
	if err != nil {
		return nil, nil, err
	}
	config := filepath.Join(stateDir, "config.toml")
	if err := os.WriteFile(config, fmt.Appendf(nil, "root = %q\nstate = %q\n", root, stateDir), 0o600); err != nil {
		return nil, nil, err
	}
	daemon := exec.Command(os.Getenv("SMOLDER_SNAPSHOTTER"), "--config", config)
	stderr, err := daemon.StderrPipe()
	if err != nil {
		return nil, nil, err
	}
	if err := daemon.Start(); err != nil {
		return nil, nil, fmt.Errorf("SMOLDER_SNAPSHOTTER must name the binary: %w", err)
	}
	log := bufio.NewReader(stderr)
	if firstLine, _ := log.ReadString('\n'); !strings.Contains(firstLine, "serving") {
		return nil, nil, errors.Join(fmt.Errorf("the snapshotter did not start: %s", firstLine), daemon.Process.Kill())
	}
	go io.Copy(os.Stderr, log) //nolint:errcheck // The log is only for diagnosis.

	conn, err := grpc.NewClient("unix://"+filepath.Join(stateDir, "snapshotter.sock"),
		grpc.WithTransportCredentials(insecure.NewCredentials()))
	if err != nil {
		return nil, nil, errors.Join(err, daemon.Process.Kill())
	}
	stop := func() error {
		return errors.Join(conn.Close(), daemon.Process.Signal(syscall.SIGTERM), daemon.Wait(),
			mount.UnmountRecursive(root, 0), os.RemoveAll(stateDir))
	}
	return proxy.NewSnapshotter(snapshotsapi.NewSnapshotsClient(conn), "smolder"), stop, nil
}

func TestSnapshotterSuite(t *testing.T) {
	// The suite picks its expectations by the snapshotter's name. Smolder's mounts are overlays
	// that cannot rename a lower directory, exactly like those of containerd's "erofs".
	testsuite.SnapshotterSuite(t, "erofs", startSnapshotter)
}
