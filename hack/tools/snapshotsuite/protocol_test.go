package snapshotsuite

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"testing"

	"github.com/containerd/containerd/v2/core/snapshots"
	"github.com/containerd/containerd/v2/pkg/testutil"
	"github.com/containerd/errdefs"
)

// newSnapshotter starts a snapshotter that is stopped at the end of the test.
func newSnapshotter(t *testing.T) snapshots.Snapshotter {
	testutil.RequiresRoot(t)
	snapshotter, stop, err := startSnapshotter(t.Context(), t.TempDir())
	requireSuccess(t, err)
	t.Cleanup(func() { requireSuccess(t, stop()) })
	return snapshotter
}

func requireSuccess(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// requireError fails unless err is of the given kind, and its message contains text.
func requireError(t *testing.T, err, kind error, text string) {
	t.Helper()
	if !errors.Is(err, kind) || !strings.Contains(err.Error(), text) {
		t.Fatalf("expected %q with the text %q, got %v", kind, text, err)
	}
}

func prepare(t *testing.T, snapshotter snapshots.Snapshotter, key, parent string) {
	t.Helper()
	_, err := snapshotter.Prepare(t.Context(), key, parent)
	requireSuccess(t, err)
}

func TestCommitCannotChangeTheParent(t *testing.T) {
	snapshotter := newSnapshotter(t)
	prepare(t, snapshotter, "first", "")
	requireSuccess(t, snapshotter.Commit(t.Context(), "base", "first"))
	prepare(t, snapshotter, "parentless", "")
	prepare(t, snapshotter, "child", "base")

	err := snapshotter.Commit(t.Context(), "top", "parentless", snapshots.WithParent("base"))
	requireError(t, err, errdefs.ErrInvalidArgument, "cannot change a snapshot's parent")
	requireSuccess(t, snapshotter.Commit(t.Context(), "top", "child", snapshots.WithParent("base")))
}

func TestErrorsKeepTheirCodeAndText(t *testing.T) {
	snapshotter := newSnapshotter(t)
	_, err := snapshotter.Stat(t.Context(), "%41é")
	requireError(t, err, errdefs.ErrNotFound, `snapshot "%41é" does not exist`)
	requireError(t, snapshotter.Walk(t.Context(), nil, "name~=a"), errdefs.ErrInvalidArgument, "name~=a")
	requireError(t, snapshotter.(snapshots.Cleaner).Cleanup(t.Context()), errdefs.ErrNotImplemented, "Remove frees")
}

func TestListIsCompleteAcrossMessages(t *testing.T) {
	// One message of the response holds 100 snapshots.
	const total = 101
	snapshotter := newSnapshotter(t)
	for number := range total {
		prepare(t, snapshotter, fmt.Sprint(number), "")
	}
	listed := map[string]bool{}
	requireSuccess(t, snapshotter.Walk(t.Context(), func(_ context.Context, info snapshots.Info) error {
		listed[info.Name] = true
		return nil
	}))
	if len(listed) != total {
		t.Fatalf("listed %d of %d snapshots", len(listed), total)
	}
}
