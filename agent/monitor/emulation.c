// SPDX-License-Identifier: Apache-2.0
/*
 * Emulates the system calls whose true results would show other sandboxes, and
 * that cannot just be refused: glibc's sysconf() does not check sysinfo() for
 * an error, and SQLite treats a failed F_GETLK as an I/O error.
 */
#include <fcntl.h>
#include <linux/magic.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/statvfs.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "lib/fs/file.h"

#include "sandbox.h"
#include "statistics.h"

/*
 * A handler returns 0, a negative errno, or this to let the kernel run the
 * call.
 */
#define CONTINUE_CALL 1
#define STATUS_SIZE_MAX ((size_t)1024 * 1024)
#define TGID_FIELD "\nTgid:"

/* @transfer is process_vm_readv() or process_vm_writev(). */
static int copy_memory(typeof(process_vm_readv) *transfer,
		       const struct seccomp_notif *call, uint64_t address,
		       void *buffer, size_t size)
{
	const struct iovec local = { buffer, size };
	/* NOLINTNEXTLINE(performance-no-int-to-ptr): the caller's address. */
	const struct iovec remote = { (void *)address, size };
	const ssize_t copied =
		transfer((pid_t)call->pid, &local, 1, &remote, 1, 0);

	/*
	 * EPERM results from host policy, such as kernel.yama.ptrace_scope=3.
	 */
	if (copied < 0)
		return errno == EPERM ? CONTINUE_CALL : -errno;
	return (size_t)copied == size ? 0 : -EFAULT;
}

static int emulate_sysinfo(const struct seccomp_notif *call)
{
	struct sysinfo info = statistics_get_sysinfo();

	return copy_memory(process_vm_writev, call, call->data.args[0], &info,
			   sizeof(info));
}

/* Before Linux 6.9, only a thread group's leader has a pidfd. */
static int open_thread_group_pidfd(pid_t thread_id)
{
	const int pidfd = (int)syscall(SYS_pidfd_open, thread_id, 0);
	rg_autobuf struct rg_buf status = { 0 };
	rg_autofree char *path = NULL;
	const char *field;

	if (pidfd >= 0)
		return pidfd;
	path = rg_asprintf("/proc/%d/status", thread_id);
	if (rg_file_read(path, STATUS_SIZE_MAX, &status))
		return -1;
	field = strstr(rg_buf_to_str(&status), TGID_FIELD);
	if (!field)
		return -1;
	return (int)syscall(SYS_pidfd_open,
			    strtol(field + strlen(TGID_FIELD), NULL, 10), 0);
}

/* Mirrors is_shared_path() in bpf/isolation.bpf.c. */
static bool is_on_shared_inode(const struct seccomp_notif *call)
{
	rg_autoclose int pidfd = open_thread_group_pidfd((pid_t)call->pid);
	rg_autoclose int fd = (int)syscall(SYS_pidfd_getfd, pidfd,
					   (int)call->data.args[0], 0);
	struct statfs filesystem;

	if (fd < 0 || fstatfs(fd, &filesystem) || fcntl(fd, F_GETFL) & O_PATH)
		return false;
	return filesystem.f_flags & ST_RDONLY ||
	       filesystem.f_type == ANON_INODE_FS_MAGIC ||
	       filesystem.f_type == NSFS_MAGIC;
}

/*
 * Answers "no conflicting lock" for a shared inode. The caller can replace the
 * descriptor before a call continues, so the LSM guard is what enforces this.
 */
static int emulate_lock_query(const struct seccomp_notif *call)
{
	const uint64_t address = call->data.args[2];
	struct flock lock;
	int ret;

	if (!is_on_shared_inode(call))
		return CONTINUE_CALL;
	ret = copy_memory(process_vm_readv, call, address, &lock, sizeof(lock));
	if (ret)
		return ret;
	if ((lock.l_type != F_RDLCK && lock.l_type != F_WRLCK) ||
	    lock.l_whence < SEEK_SET || lock.l_whence > SEEK_END ||
	    ((int)call->data.args[1] == F_OFD_GETLK && lock.l_pid))
		return -EINVAL;
	lock.l_type = F_UNLCK;
	return copy_memory(process_vm_writev, call, address, &lock,
			   sizeof(lock));
}

static void on_seccomp_notification(evutil_socket_t listener, short events,
				    void *user_data)
{
	const struct rg_app *limits = user_data;
	struct seccomp_notif_resp response = { 0 };
	struct seccomp_notif call = { 0 };
	int result;

	/* ENOENT: a signal has interrupted the call. */
	if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call))
		return;
	if (call.data.nr == SYS_fcntl)
		result = emulate_lock_query(&call);
	else
		result = limits->backend ? CONTINUE_CALL :
					   emulate_sysinfo(&call);
	response.id = call.id;
	if (result == CONTINUE_CALL)
		response.flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
	else
		response.error = result;
	ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &response);
}

int sandbox_emulate_calls(struct event_base *base, int listener,
			  const struct rg_app *limits)
{
	struct event *readable = event_new(base, listener, EV_READ | EV_PERSIST,
					   on_seccomp_notification,
					   (void *)limits);

	if (!readable || event_add(readable, NULL))
		return rg_set_error(-ENOMEM,
				    "cannot watch the seccomp listener");
	return 0;
}
